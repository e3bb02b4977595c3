"""One call of ``boost_model``: the data, and what the original model makes of it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.metrics import get_scorer

from skboost._llboost.core.constraints import (
    FIXED_MARGIN,
    KEPT_MARGIN,
    Constraint,
    FixLabels,
    FixValues,
    KeepLabels,
    MaxDrift,
)
from skboost._llboost.core.links import DecisionLink, Identity, Link, Sigmoid, Softmax
from skboost._llboost.roles import Classification, Regression
from skboost._torch.reading import LayerRows, Reader
from skboost._torch.targets import Kind
from skboost._utils.backend import HostArray, cpu_backend
from skboost.exceptions import ConflictError


@dataclass(frozen=True)
class Stored:
    """Data, the original's features of it or their summary, and each row's sample.

    Of a holdout, only the ``counted`` rows are neither protected nor new.
    """

    data: Iterable[Any]
    features: Any
    owners: HostArray
    counted: Any = None


@dataclass(frozen=True)
class Request:
    """What was asked for.

    ``copy`` reads the model that takes the patch, which is all that changes.
    ``booster`` is unfitted. ``new`` has the rows of ``new_data``, with the targets
    ``y``, and ``fixed`` marks its samples that have to come out right.
    """

    original: Reader
    copy: Reader
    booster: Any
    kind: Kind
    new_data: Iterable[Any]
    new: LayerRows
    y: HostArray
    fixed: HostArray
    protected: Stored
    holdout: Stored | None

    @cached_property
    def tolerance(self) -> float:
        """The change that does not count as one: that of sums in float32, and more."""
        targets = np.abs(self.y).max() if self.kind == "values" else 0.0
        return float(1e-4 * max(self.original.largest, targets))

    @cached_property
    def rounding(self) -> float:
        """What the model's own precision, or another batch, may move a score by."""
        return max(self.original.last.eps, 1e-5) * self.original.largest

    @property
    def is_half(self) -> bool:
        """Whether the model computes in 16 bits, by its weights or by autocast."""
        return self.original.last.eps > 1e-4

    @property
    def link(self) -> Link:
        """The link of the copy's last layer, which may have gained classes."""
        if self.kind == "values":
            return Identity()
        several = self.copy.last.layer.out_features > 1
        return Softmax() if self.kind == "classes" and several else Sigmoid()

    def targets(self, y: HostArray) -> HostArray:
        """Lay targets out as the link takes them."""
        encoded = y.astype(int) if self.kind == "classes" else y.reshape(len(y), -1)
        return self.link.targets(encoded, self.copy.last.layer.out_features)

    def margin_or(self, default: float) -> float:
        """Return the booster's margin, or else ``default``."""
        margin = getattr(self.booster, "margin", "auto")
        return default if isinstance(margin, str) else float(margin)

    @property
    def promises(self) -> tuple[Constraint, ...]:
        """What protected rows are promised, short of keeping their very outputs."""
        link, promises = self.link, list[Constraint]()
        if isinstance(link, DecisionLink) and self.booster.preserve != "outputs":
            margin = self.margin_or(KEPT_MARGIN) * (self.booster.solver == "convex")
            promises.append(
                KeepLabels(link, margin, max(self.tolerance, self.rounding))
            )
        if self.booster.max_drift:
            promises.append(MaxDrift(self.booster.max_drift, self.rounding))
        return tuple(promises)

    def score(self, head: Any, features: HostArray, y: HostArray) -> float:
        """Return the booster's score of a head."""
        task = Regression if self.kind == "values" else Classification
        scorer = get_scorer(self.booster.scoring or task.scoring)
        return float(scorer(head, features, y))

    def fix(
        self, scores: HostArray, y: HostArray, slack: float
    ) -> FixLabels | FixValues:
        """Return the promise that rows with these scores come out right."""
        link, targets = self.link, self.targets(y)
        if not isinstance(link, DecisionLink):
            return FixValues(targets - scores, targets, self.tolerance, cpu_backend(0))
        margins = np.full(len(y), max(self.margin_or(FIXED_MARGIN) - slack, 0))
        return FixLabels(link, scores, targets, margins, self.rounding, cpu_backend(0))

    def fit(
        self, rows: HostArray | None = None, *, fixes: bool = True, **settings: Any
    ) -> Any:
        """Fit a clone of the booster to some new rows, with these settings for once."""
        new, last = self.new, self.original.last
        take = slice(None) if rows is None else rows
        given = {"estimator": last.head(self.kind), "protect": self.protected.features}
        fitted = clone(self.booster).set_params(**given | settings)
        fitted._is_limited_later = self.booster.max_change_rate is not None
        samples = new.samples[take]
        try:
            fitted.fit(
                new.features[take],
                self.y[take],
                # The tokens of one text are held out together.
                groups=samples if last.layout == "tokens" else None,
                must_fix=self.fixed[samples] if fixes and self.fixed.any() else None,
            )
        except ConflictError as error:  # it names rows, which may be tokens
            error.rows = np.unique(samples[error.rows])
            error.protected_rows = np.unique(
                self.protected.owners[error.protected_rows]
            )
            raise
        del fitted._is_limited_later
        fitted._rounds = None  # it keeps no data
        own = {name: getattr(self.booster, name) for name in ("protect", *settings)}
        return fitted.set_params(**own)
