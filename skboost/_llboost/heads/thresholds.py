"""Where a threshold classifier cuts the scores of the model inside it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from skboost._llboost.heads import wrappers
from skboost._llboost.heads.linear.models import LinearClassifier, logistic_link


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
    link = logistic_link if by_probability else None
    even = LinearClassifier(np.ones((1, 1)), None, classes, link)
    answer = wrappers.with_decider(thresholded, even).predict(np.zeros((1, 1)))[0]
    second = bool(answer == classes[1]) == (middle >= level)
    if not by_probability:
        return level if second else -level, second
    share = np.clip(level if second else 1 - level, 1e-15, 1 - 1e-15)
    return float(score_at(share)), second
