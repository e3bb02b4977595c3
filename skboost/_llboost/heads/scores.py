"""Any fitted model as scores that a correction is added to, and the way back."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.base import is_classifier

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.arrays.rows import precision_of
from skboost._llboost.constraints.base import Outputs
from skboost._llboost.data.samples import count_rows, take_rows
from skboost._llboost.data.targets import encode
from skboost._llboost.heads import objectives, thresholds, wrappers
from skboost._llboost.heads.corrected import (
    AnyCorrection,
    Corrected,
    CorrectedClassifier,
    CorrectedRegressor,
    ask,
    last_inputs,
    original_of,
    per_class,
)
from skboost._llboost.heads.linear.affine import identity_head
from skboost._llboost.heads.objectives import links
from skboost._llboost.heads.responses import Response
from skboost._llboost.links.base import Link
from skboost._llboost.links.sigmoid import Sigmoid
from skboost._llboost.links.softmax import Softmax

# What is added to probabilities, where some are 0 and where none are.
FLOORS = 1e-3, 1e-30
# So many rows of each sample test how the outputs follow from the scores.
MAX_TESTED_ROWS = 2000


class ScoredModel:
    """A user's model, read and then tested on some ``samples`` of their rows.

    Attributes
    ----------
    last : estimator
        The step inside any Pipelines, thresholds and transformed targets.
    objective : Objective
        That step's, or if it is a corrected model, that of the one inside.
    classes : ndarray or None
    n_outputs : int
    response : Response or None
        From a regressor's scores to its predictions, unless they are equal.
    precision : float
        The relative rounding of a corrected model's outputs.
    """

    def __init__(self, model: Any, *samples: Any) -> None:
        self._layers = wrappers.all_layers(model)
        self.model, self.last = model, self._layers[-1]
        self.objective = objectives.read(original_of(self.last))
        self.objective.check(is_classifier(model))
        self.classes: HostArray | None = None
        self.response: Response | None = None
        self.precision, self._threshold = precision_of(float), 0.0
        self._plain: Any
        tested = [_reaching(model, _some_rows(X)) for X in samples]
        if is_classifier(model):
            self._read_classifier(tested)
        else:
            self._read_regressor(tested[0])
        self.n_outputs: int = self._plain.scores(tested[-1]).shape[1]

    def inputs(self, X: Any) -> Any:
        """Return the user's rows as a correction gets them."""
        return last_inputs(self.last, _reaching(self.model, X))

    def scores(self, X: Any) -> HostArray:
        """Return the old scores of the user's rows: (n_outputs, n_rows)."""
        return self._plain.scores(_reaching(self.model, X)).T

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
        """Return the model's link, given new rows with encoded targets."""
        if self.classes is None:
            link = links.regressor_link(self.objective, scores, y, weights)
            if self.response is not None:  # errors of predictions are not its aim
                link.scoring = link.loss_scoring = None
            return link
        return links.classifier_link(
            scores, y, weights, temperature=self._temperature, threshold=self._threshold
        )

    def identity(self) -> Any:
        """Return a model that predicts from scores as this one does, or None."""
        if self.response is not None or self._threshold:
            return None
        link = None
        if hasattr(self._plain, "predict_proba"):
            link = partial(_probabilities, self._plain.slope or 1.0)
        return identity_head(self.n_outputs, self.classes, link)

    def around(self, last: Any) -> Any:
        """Return another last step, in copies of all that stands around this one."""
        return wrappers.rebuild(self._layers, last)

    def corrected(self, correction: AnyCorrection | None, *, own: bool = False) -> Any:
        """Return the model with a correction. Unless ``own``, it shares its steps."""
        last = copy.copy(self._plain)
        last.correction = correction
        if not own:
            return wrappers.rebuild(self._layers, last, copier=copy.copy)
        last.model = copy.deepcopy(last.model)
        return self.around(last)

    def outputs(self, model: Any, X: Any) -> Iterator[Outputs]:
        """Run the user's model, or one made by ``around`` or ``corrected``."""
        predictions = ask(model, "predict", X)
        if self.classes is None:
            yield Outputs(predictions.reshape(len(predictions), -1).T.astype(float))
            return
        last = wrappers.all_layers(model)[-1]
        if model is self.model or not isinstance(last, Corrected):
            inner, last = last, copy.copy(self._plain)
            last.model = inner
        link = Softmax() if self.n_outputs > 1 else Sigmoid()
        yield Outputs(
            last.scores(_reaching(model, X)).T,
            link.targets(self.encode(predictions.ravel()), self.n_outputs),
            partial(ask, model, "predict_proba", X)
            if hasattr(model, "predict_proba")
            else None,
        )

    def _read_regressor(self, rows: Any) -> None:
        name, scale = self.objective.response, self.objective.scale
        transformers = wrappers.target_transformers(self.model)
        if transformers or name != "identity":
            self.response = Response(name, scale, transformers)
        # In another type, the inverse transform would round every prediction otherwise.
        own_type = ask(self.last, "predict", rows).dtype
        keeps_type = bool(transformers) and own_type == np.float32
        if keeps_type:
            self.precision = precision_of(own_type)
        self._plain = CorrectedRegressor(self.last, None, name, scale, keeps_type)

    def _read_classifier(self, tested: list[Any]) -> None:
        cutters = (x for x in self._layers if isinstance(x, wrappers.Thresholded))
        cutter = next(cutters, None)
        self._plain = plain = _decider(
            self.last, tested, self.objective.threshold, cutter
        )
        self.classes, self._threshold = plain.classes_, plain.threshold
        slope = plain.slope or 1.0
        logits = plain.proportional or plain.source == "probabilities"
        self._temperature = 1 / slope if logits else None
        if cutter is not None:
            lift = 0.0 if plain.proportional else plain.floor
            level, second = thresholds.find_threshold(
                cutter, lambda p: np.log((p + lift) / (1 - p + lift)) / slope
            )
            # A forest's probabilities often lie on the threshold itself.
            self._threshold = level + (-1e-13 if second else 1e-13) * max(1, abs(level))


def _decider(
    last: Any, tested: list[Any], threshold: float, cutter: Any
) -> CorrectedClassifier:
    """Find the scores that decide a classifier's labels, or those of its ``cutter``."""

    def on_rows(model: Any, method: str) -> HostArray:
        return np.concatenate([ask(model, method, rows) for rows in tested])

    name, labels = type(original_of(last)).__name__, on_rows(last, "predict")
    if labels.size > len(labels):  # CatBoost gives one label as a column
        raise ValueError(
            f"{name} gives a row several labels, and a correction needs the one class "
            "with the highest score."
        )
    sources, shares = [], None
    if hasattr(last, "decision_function"):
        sources.append("auto")
    elif objectives.library_of(last):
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
        plain = CorrectedClassifier(last, None, floor, source, threshold=threshold)
        scores = on_rows(plain, "scores")
        if per_class(scores).shape[1] != len(plain.classes_):
            continue
        if shares is not None and source != "probabilities":
            plain.slope, plain.proportional = _slope(scores, shares, floor)
        if cutter is None:
            decides = np.array_equal(
                plain.classes_[plain.decide(scores)], labels.ravel()
            )
        else:
            gives_shares = plain.proportional or source == "probabilities"
            decides = gives_shares or not thresholds.cuts_probabilities(cutter)
        if decides:
            return plain
    raise ValueError(
        f"{name} does not predict the one class with the highest score, which a "
        "correction needs. For a threshold, use FixedThresholdClassifier."
    )


def _reaching(model: Any, X: Any) -> Any:
    """Return the rows as the last of all the model's layers gets them."""
    return wrappers.through(wrappers.all_transformers(model), X)


def _some_rows(X: Any) -> Any:
    if (n_rows := count_rows(X)) <= MAX_TESTED_ROWS:
        return X
    return take_rows(X, np.linspace(0, n_rows - 1, MAX_TESTED_ROWS).astype(int))


def _probabilities(slope: float, scores: HostArray) -> HostArray:
    return softmax(slope * per_class(scores), axis=1)


def _slope(scores: HostArray, shares: HostArray, floor: float) -> tuple[float, bool]:
    """Return by how much the log-odds follow the scores, and whether they just do."""

    def fitted(logs: HostArray, usable: HostArray) -> float:
        # Each class against the likeliest, which rounding has left alone.
        x, y = (
            (values - np.take_along_axis(values, shares.argmax(1)[:, None], 1))[usable]
            for values in (per_class(scores), logs)
        )
        return float(x @ y / (x @ x)) if x @ y > 0 else 1.0

    usable = shares > 1e-3
    slope = fitted(np.log(np.where(usable, shares, 1.0)), usable)
    # A round number, such as 1 or LightGBM's sigmoid, wins over its noisy estimate.
    for exact in (1.0, float(f"{slope:.4g}"), slope):
        if np.allclose(_probabilities(exact, scores), shares, rtol=0, atol=1e-6):
            return exact, True
    return fitted(np.log(shares + floor), np.ones_like(usable)), False
