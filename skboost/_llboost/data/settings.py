"""The parameters that steer a fit, and what they mean together."""

from dataclasses import dataclass, fields
from typing import Any, Self

from skboost._llboost.feature_subspace import FeatureSubspace


@dataclass(frozen=True)
class Settings:
    """An estimator's parameters, the seed drawn from them, and the GPU of its input.

    A regressor's ``preserve`` is "outputs". ``max_drift=0`` becomes that too, and only
    ``zero_drift`` recalls it. ``in_passes`` lets many protected rows stay unread.
    """

    gamma: float | str
    rank: float | None
    n_candidates: int
    scoring: Any
    device: str
    verbose: int
    seed: int
    data_gpu: int | None
    in_passes: bool
    uses_protect: bool
    preserve: str = "outputs"
    max_drift: float | None = None
    zero_drift: bool = False
    margin: float | str = "auto"
    new_classes: str = "error"
    kernel: Any = None
    length_scale: float | str = "auto"
    max_trees: int = 300
    max_change_rate: float | None = None
    #: Whether the caller holds the patch to a change rate, once it is found.
    is_limited_later: bool = False

    @classmethod
    def of(
        cls, parameters: dict[str, Any], seed: int, gpu: int | None, in_passes: bool
    ) -> Self:
        """Pick the settings from an estimator's parameters."""
        own = {f.name: parameters[f.name] for f in fields(cls) if f.name in parameters}
        if isinstance(parameters["protect"], FeatureSubspace):
            own["preserve"] = "outputs"  # labels need the rows
        if own["max_drift"] == 0:  # which only an exact null space can give
            own.update(max_drift=None, rank=None, preserve="outputs", zero_drift=True)
        own["uses_protect"] = parameters["protect"] is not None
        return cls(**own, seed=seed, data_gpu=gpu, in_passes=in_passes)

    @property
    def holds_directions(self) -> bool:
        """Whether the step has to avoid the protected rows' span, or a part of it."""
        free = self.preserve == "labels" or self.max_drift is not None
        return self.rank is not None or not free

    def margin_or(self, default: float) -> float:
        """Return the margin that the user gave, or else ``default``."""
        return default if isinstance(self.margin, str) else float(self.margin)
