"""Any fitted model as scores that a correction can be added to.

Which of its methods gives the scores that decide, and how its probabilities follow from
them, is found by running the model on some of the user's rows. The kernel's head and
that of added trees build on this.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.base import is_classifier

from skboost._llboost.core import objectives
from skboost._llboost.core.constraints import Outputs
from skboost._llboost.core.head import Head, encode
from skboost._llboost.core.links import Link, Response, Sigmoid, Softmax
from skboost._llboost.models import corrected, linear_models, wrappers
from skboost._llboost.models.catboost import safe_copy
from skboost._llboost.models.columns import ColumnReader
from skboost._llboost.models.libraries import library_of, read_objective
from skboost._llboost.models.origins import columns_made_from
from skboost._llboost.models.wrappers import Unwrapped, unwrap
from skboost._utils import containers
from skboost._utils.backend import HostArray

# What is added to probabilities, where some are 0 and where none are.
FLOORS = 1e-3, 1e-30
# So many rows of each sample test how the outputs follow from the scores.
MAX_TESTED_ROWS = 2000


class ScoredHead(Head):
    """A user's model, read and then tested on some ``samples`` of their rows.

    This is the base of the heads that leave the model's scores as they are, and add a
    kernel's or some trees' to them.

    Attributes
    ----------
    unwrapped : Unwrapped
        The model's layers.
    """

    takes_raw_rows = always_has_room = True

    def __init__(self, model: Any, *samples: Any, floored: bool = False) -> None:
        self.model, self.unwrapped = model, unwrap(model)
        self.objective = read_objective(self.unwrapped.original)
        self.objective.check(is_classifier(model))
        self.classes = None
        self.precision, self._threshold = containers.precision_of(float), 0.0
        tested = [self.unwrapped.transform(_some_rows(X)) for X in samples]
        self._plain = without_correction(
            self.unwrapped, self.objective, tested, floored=floored
        )
        if is_classifier(model):
            self._read_classifier()
        else:
            self._read_regressor()
        self.n_outputs = self._plain.scores(tested[-1]).shape[1]

    def ignore(self, wanted: Any, X: Any) -> None:
        """Keep the correction from reading these of the user's columns, like X's."""
        if wanted is not None:
            layout, inputs = (
                self.objective.layout,
                self.unwrapped.transform(_some_rows(X)),
            )
            made = columns_made_from(
                wanted, self.unwrapped.steps, X, ColumnReader.fit(layout, inputs)
            )
            self.objective = replace(
                self.objective, layout=replace(layout, ignored=layout.ignored + made)
            )

    def old_scores(self, X: Any) -> HostArray:
        """Return the old scores of the user's rows: (n_outputs, n_rows)."""
        return self._plain.scores(self.unwrapped.transform(X)).T

    def encode(self, y: HostArray) -> HostArray:
        """Return the indices of classes, or targets as the last step learns them."""
        encoded = encode(y, self.classes, self.n_outputs)
        if (response := self.response) is None:
            return encoded
        # LightGBM learns the root of the targets, as a transformer would have it.
        rooted = response.name == "square"
        learned = (response.scores if rooted else response.transform)(encoded.T).T
        if len(outside := encoded[~np.isfinite(learned)]):
            raise ValueError(
                "The model transforms its targets, and that gives no finite value for "
                f"the new rows' target {outside[0]:g}."
            )
        return learned

    def link(self, scores: HostArray, y: HostArray, weights: HostArray) -> Link:
        if self.classes is None:
            link = objectives.regressor_link(self.objective, scores, y, weights)
            if self.response is not None:  # errors of predictions are not its aim
                link.scoring = link.loss_scoring = None
            return link
        return objectives.classifier_link(
            scores, y, weights, self._temperature, self._threshold
        )

    def identity(self) -> Any:
        if self.response is not None or self._threshold:
            return None
        link = None
        if hasattr(self._plain, "predict_proba"):
            link = partial(_probabilities, self._plain.slope or 1.0)
        return linear_models.identity_head(self.n_outputs, self.classes, link)

    def corrected(
        self, correction: corrected.AnyCorrection | None, *, own: bool = False
    ) -> Any:
        """Return the model with a correction. Unless ``own``, it shares its steps."""
        last = copy.copy(self._plain)
        last.correction = correction
        if not own:
            return self.unwrapped.around(last, copier=copy.copy)
        last.model = safe_copy(last.model)
        return self.unwrapped.around(last)

    def outputs(self, model: Any, X: Any) -> Iterator[Outputs]:
        """Run the user's model, or a patched one."""
        predictions = containers.ask(model, "predict", X)
        if self.classes is None:
            yield Outputs(predictions.reshape(len(predictions), -1).T.astype(float))
            return
        last = (unwrapped := unwrap(model)).last
        if model is self.model or not isinstance(last, corrected.Corrected):
            inner, last = last, copy.copy(self._plain)
            last.model = inner
        has_shares = hasattr(model, "predict_proba")
        link = Softmax() if self.n_outputs > 1 else Sigmoid()
        yield Outputs(
            last.scores(unwrapped.transform(X)).T,
            link.targets(self.encode(predictions.ravel()), self.n_outputs),
            partial(containers.ask, model, "predict_proba", X) if has_shares else None,
        )

    def _read_regressor(self) -> None:
        name, scale = self.objective.response, self.objective.scale
        transformers = self.unwrapped.target_transformers
        if transformers or name != "identity":
            self.response = Response(name, scale, transformers)
        if self._plain.keeps_type:
            self.precision = containers.precision_of(np.float32)

    def _read_classifier(self) -> None:
        cutter, plain = self.unwrapped.thresholded, self._plain
        self.classes, self._threshold = plain.classes_, plain.threshold
        slope = plain.slope or 1.0
        logits = plain.proportional or plain.source == "probabilities"
        self._temperature = 1 / slope if logits else None
        if cutter is not None:
            lift = 0.0 if plain.proportional else plain.floor
            level, second = find_threshold(
                cutter, lambda p: np.log((p + lift) / (1 - p + lift)) / slope
            )
            # A forest's probabilities often lie on the threshold itself.
            self._threshold = level + (-1e-13 if second else 1e-13) * max(1, abs(level))


def without_correction(
    unwrapped: Unwrapped,
    objective: objectives.Objective,
    tested: list[Any],
    *,
    floored: bool,
) -> Any:
    """Return the last layer as a corrected model, whose correction is still None.

    ``tested`` has some sets of rows as that layer takes them. If ``floored``, the
    scores of a model of probabilities do not depend on whether those rows show a 0.
    """
    last, cutter = unwrapped.last, unwrapped.thresholded
    if is_classifier(last):
        return _decider(last, tested, objective.threshold, cutter, floored)
    # In another type, the inverse transform would round every prediction otherwise.
    single = containers.ask(last, "predict", tested[0]).dtype == np.float32
    keeps_type = bool(unwrapped.target_transformers) and single
    return corrected.CorrectedRegressor(
        last, None, objective.response, objective.scale, keeps_type
    )


def _decider(
    last: Any, tested: list[Any], threshold: float, cutter: Any, floored: bool
) -> corrected.CorrectedClassifier:
    """Find the scores that decide a classifier's labels, or those of its ``cutter``."""

    def on_rows(model: Any, method: str) -> HostArray:
        return np.concatenate([containers.ask(model, method, rows) for rows in tested])

    name, labels = type(unwrap(last).original).__name__, on_rows(last, "predict")
    if labels.size > len(labels):  # CatBoost gives one label as a column
        raise ValueError(
            f"{name} gives a row several labels, and a correction needs the one class "
            "with the highest score."
        )
    sources, shares = [], None
    if hasattr(last, "decision_function"):
        sources.append("auto")
    elif library_of(last):
        sources.append("raw")
    if hasattr(last, "predict_proba"):
        sources.append("probabilities")
        shares = on_rows(last, "predict_proba").astype(float)
    if not sources:
        raise ValueError(
            f"{name} has neither decision_function nor predict_proba, so it has no "
            "scores to correct. A VotingClassifier, say, needs voting='soft'."
        )
    floor = FLOORS[shares is None or bool(shares.all())]
    for source in sources:
        floor = FLOORS[0] if floored and source == "probabilities" else floor
        plain = corrected.CorrectedClassifier(
            last, None, floor, source, threshold=threshold
        )
        scores = on_rows(plain, "scores")
        if corrected.per_class(scores).shape[1] != len(plain.classes_):
            continue
        if shares is not None and source != "probabilities":
            plain.slope, plain.proportional = _slope(scores, shares, floor)
        if cutter is None:
            decides = np.array_equal(
                plain.classes_[plain.decide(scores)], labels.ravel()
            )
        else:
            gives_shares = plain.proportional or source == "probabilities"
            decides = gives_shares or not cuts_probabilities(cutter)
        if decides:
            return plain
    raise ValueError(
        f"{name} does not predict the one class with the highest score, which a "
        "correction needs. For a threshold, use FixedThresholdClassifier."
    )


def _some_rows(X: Any) -> Any:
    if (n_rows := containers.count_rows(X)) <= MAX_TESTED_ROWS:
        return X
    return containers.take_rows(X, containers.evenly_spaced(n_rows, MAX_TESTED_ROWS))


def _probabilities(slope: float, scores: HostArray) -> HostArray:
    return softmax(slope * corrected.per_class(scores), axis=1)


def _slope(scores: HostArray, shares: HostArray, floor: float) -> tuple[float, bool]:
    """Return by how much the log-odds follow the scores, and whether they just do."""

    def fitted(logs: HostArray, usable: HostArray) -> float:
        # Each class against the likeliest, which rounding has left alone.
        x, y = (
            (values - np.take_along_axis(values, shares.argmax(1)[:, None], 1))[usable]
            for values in (corrected.per_class(scores), logs)
        )
        return float(x @ y / (x @ x)) if x @ y > 0 else 1.0

    usable = shares > 1e-3
    slope = fitted(np.log(np.where(usable, shares, 1.0)), usable)
    # A round number, such as 1 or LightGBM's sigmoid, wins over its noisy estimate.
    for exact in (1.0, float(f"{slope:.4g}"), slope):
        if np.allclose(_probabilities(exact, scores), shares, rtol=0, atol=1e-6):
            return exact, True
    return fitted(np.log(shares + floor), np.ones_like(usable)), False


def cuts_probabilities(thresholded: Any) -> bool:
    """Tell whether the threshold is a probability, and not a score."""
    method = thresholded.response_method
    return method != "decision_function" and hasattr(thresholded, "predict_proba")


def find_threshold(
    thresholded: Any, score_at: Callable[[float], float]
) -> tuple[float, bool]:
    """Return the score that parts the classes, and whether it gives the second.

    ``score_at`` gives the score at which the second class has a probability.
    """
    by_probability = cuts_probabilities(thresholded)
    level = getattr(thresholded, "best_threshold_", None)
    level = thresholded.threshold if level is None else level
    middle = 0.5 if by_probability else 0.0
    level = middle if isinstance(level, str) else float(level)  # "auto"
    # A tuned classifier keeps its positive class to itself. It predicts that class at
    # the threshold and above, so its answer for an even score shows which it is.
    classes = np.asarray(thresholded.classes_)
    link = linear_models.logistic_link if by_probability else None
    even = linear_models.LinearClassifier(np.ones((1, 1)), None, classes, link)
    answer = wrappers.with_decider(thresholded, even).predict(np.zeros((1, 1)))[0]
    second = bool(answer == classes[1]) == (middle >= level)
    if not by_probability:
        return level if second else -level, second
    share = np.clip(level if second else 1 - level, 1e-15, 1 - 1e-15)
    return float(score_at(share)), second
