"""The displays behind :mod:`skboost.plotting`, and what they share.

``llboost`` draws a patch and what it changes, and ``star`` an ensemble. matplotlib is
imported only when something is drawn.
"""

from typing import Any

from sklearn.utils.validation import check_is_fitted

from skboost._llboost.models.wrappers import unwrap


def fitted(estimator: Any, kind: type, name: str) -> Any:
    """Return the estimator of that kind at the end of any Pipelines and searches."""
    for layer in unwrap(estimator).of_type(kind):
        check_is_fitted(layer)
        return layer
    raise ValueError(
        f"This display needs a fitted {name} estimator, or a Pipeline or a refitted "
        f"search that ends in one, got {type(estimator).__name__}."
    )


class Display:
    """Base class of the displays."""

    def _use_axes(self, ax: Any) -> Any:
        """Set ``ax_`` and ``figure_``, making them unless ``ax`` is given."""
        if ax is None:
            try:
                import matplotlib.pyplot as plt
            except ImportError as error:
                raise ImportError(
                    f"{type(self).__name__} needs matplotlib. Install the 'plot' "
                    'extra: pip install ".[plot]" in a clone of skboost.'
                ) from error
            _, ax = plt.subplots(layout="constrained")
        self.ax_, self.figure_ = ax, ax.figure
        return ax

    @staticmethod
    def _line_style(given: dict[str, Any], **defaults: Any) -> dict[str, Any]:
        """Let the caller's properties win, under their short names too."""
        from matplotlib.cbook import normalize_kwargs
        from matplotlib.lines import Line2D

        return defaults | normalize_kwargs(given, Line2D)
