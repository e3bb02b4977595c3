"""The link that matches what a model was trained for."""

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.links.base import DecisionLink
from skboost._llboost.links.sigmoid import Sigmoid
from skboost._llboost.links.softmax import Softmax
from skboost._llboost.links.temperature import with_fitted_temperature


def classifier_link(
    scores: HostArray, y: HostArray, weights: HostArray, *, logits: bool
) -> DecisionLink:
    """Return cross-entropy, at a fitted temperature unless the scores are logits."""
    kind = Sigmoid if len(scores) == 1 else Softmax
    if logits:
        return kind(loss_scoring="neg_log_loss")
    link = kind()
    return with_fitted_temperature(link, scores, link.targets(y, len(scores)), weights)
