"""Pictures of fitted estimators, as displays in scikit-learn's style.

Make one with ``from_estimator``. It keeps its data and its artists as attributes, and
``plot`` draws it again on other axes. Drawing needs the ``plot`` extra.
"""

from skboost._plotting.llboost import (
    ChangeDisplay,
    ChangeRateDisplay,
    GammaSearchDisplay,
    SpectrumDisplay,
)
from skboost._plotting.star import StarHistoryDisplay, StarWeightsDisplay

__all__ = [
    "ChangeDisplay",
    "ChangeRateDisplay",
    "GammaSearchDisplay",
    "SpectrumDisplay",
    "StarHistoryDisplay",
    "StarWeightsDisplay",
]
