"""Opening estimators that an earlier release pickled."""

import inspect
from typing import Any


class DefaultsOnLoadMixin:
    """Gives a parameter that is newer than a pickle its default.

    Without it ``repr``, ``clone`` and ``fit`` would fail on such an estimator.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        parameters = inspect.signature(type(self)).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        super().__setstate__(defaults | state)  # type: ignore[misc]
