"""The parameters that steer a boost, and what they mean together."""

from dataclasses import dataclass, fields
from typing import Any, Self

from skboost._llboost.feature_subspace import FeatureSubspace


@dataclass(frozen=True)
class Settings:
    """An estimator's parameters, the seed drawn from them, and the GPU of its input.

    A regressor's ``preserve`` is "outputs".
    """

    solver: str
    gamma: float | str
    rank: float | None
    n_candidates: int
    scoring: Any
    device: str
    verbose: int
    seed: int
    data_gpu: int | None
    uses_protect: bool
    preserve: str = "outputs"
    max_drift: float | None = None
    margin: float | str = "auto"
    new_classes: str = "error"
    kernel: Any = None
    length_scale: float | str = "auto"

    @classmethod
    def of(cls, parameters: dict[str, Any], seed: int, data_gpu: int | None) -> Self:
        """Pick the settings from an estimator's parameters."""
        own = {f.name: parameters[f.name] for f in fields(cls) if f.name in parameters}
        if isinstance(parameters["protect"], FeatureSubspace):
            own["preserve"] = "outputs"  # labels need the rows
        if own["kernel"] is not None and own.get("preserve") == "auto":
            own["preserve"] = "outputs" if own["max_drift"] is None else "labels"
        if own["max_drift"] == 0:  # which only an exact null space can give
            own |= {"max_drift": None, "rank": None, "preserve": "outputs"}
        uses_protect = parameters["protect"] is not None
        return cls(**own, seed=seed, data_gpu=data_gpu, uses_protect=uses_protect)

    @property
    def chooses_gamma(self) -> bool:
        """Whether the convex solver picks gamma out of fold."""
        return self.solver == "convex" and self.gamma == "auto"

    def margin_or(self, default: float) -> float:
        """Return the margin that the user gave, or else ``default``."""
        return default if isinstance(self.margin, str) else float(self.margin)
