"""``FeatureSubspace``, the public summary of protected rows.

It checks the user's batches, has ``summary`` condense them, and remembers the
directions that ``subspace`` finds in the result. Solvers use it for rows in memory too.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self

import array_api_compat

from skboost._llboost.linear.subspace import Subspace, find_subspace
from skboost._llboost.linear.summary import (
    Summary,
    block_summaries,
    check_subspace_fits,
    combine,
    summarise_on_cluster,
)
from skboost._utils.backend import (
    Backend,
    HostArray,
    backend_near,
    check_device,
    cpu_backend,
)
from skboost._utils.containers import column_names, count_entries

_NO_ROWS = "There are no rows to summarise: at least 1 sample is required."


@dataclass(frozen=True, eq=False, repr=False)
class FeatureSubspace:
    """A summary of the rows to protect, made in one pass and bounded memory.

    Pass it as an LLBoost estimator's ``protect``. It serves every ``rank``, and heads
    with or without an intercept. It is immutable, so ``clone`` shares it, and a grid
    search never reads the rows again. Make one with :meth:`from_array` or
    :meth:`from_batches`.

    For d features it holds about d x d numbers. Rows that take less room than that are
    held as they are.

    Attributes
    ----------
    n_samples : int
        The number of rows summarised.
    n_features : int
        Their number of columns.
    feature_names : tuple of str or None
        The names of the columns, if the rows came as tables.

    See Also
    --------
    skboost.plotting.SpectrumDisplay : Plot the spectrum.

    Notes
    -----
    Without the rows an estimator cannot keep their labels or count flips, and its
    ``train_drift_`` is an upper bound.

    Examples
    --------
    >>> import numpy as np
    >>> from skboost import FeatureSubspace
    >>> rng = np.random.default_rng(0)
    >>> mixing = rng.normal(size=(5, 40))
    >>> batches = (rng.normal(size=(1000, 5)) @ mixing for _ in range(20))
    >>> subspace = FeatureSubspace.from_batches(batches)
    >>> subspace
    FeatureSubspace(n_samples=20000, n_features=40)
    >>> len(subspace.spectrum()), len(subspace.spectrum(intercept=True))
    (5, 6)
    """

    _summary: Summary
    feature_names: tuple[str, ...] | None = None
    # By device and intercept. Pickles leave it out.
    _found: dict[tuple[str, bool], Subspace] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if not isinstance(self._summary, Summary):
            raise TypeError(
                "Make a FeatureSubspace with FeatureSubspace.from_array(X) or "
                "FeatureSubspace.from_batches(batches)."
            )

    @classmethod
    def from_array(cls, X: Any, *, device: str = "auto") -> Self:
        """Summarise the rows of one array.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The features as the head takes them. A memory-mapped array is read in
            blocks, a CuPy array stays on its GPU, and a Dask array is reduced by
            Dask's scheduler, so that only the summary reaches the client.
        device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
            Where to multiply. "auto" is where the rows are.

        Returns
        -------
        subspace : FeatureSubspace
            The summary, on the host.
        """
        if isinstance(X, Iterator):
            raise ValueError("X is an iterator: use FeatureSubspace.from_batches.")
        if not array_api_compat.is_dask_array(X):
            return cls._from_named([("X", X)], device)
        check_device(device, available=False)  # only the workers need the GPU
        if (summary := summarise_on_cluster(X, device)) is None:
            raise ValueError(_NO_ROWS)
        return cls(summary)

    @classmethod
    def from_batches(cls, batches: Iterable[Any], *, device: str = "auto") -> Self:
        """Summarise batches of rows, reading each once.

        Parameters
        ----------
        batches : iterable of {array-like, sparse matrix}
            Each has the shape (n_rows, n_features), with any number of rows. An error
            names a bad batch by its position, counted from 0.
        device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
            Where to multiply. "auto" is where the first batch is.

        Returns
        -------
        subspace : FeatureSubspace
            The summary, on the host.
        """
        if len(getattr(batches, "shape", ())) == 2:
            raise ValueError("batches is one matrix: use FeatureSubspace.from_array.")
        named = ((f"Batch {index}", batch) for index, batch in enumerate(batches))
        return cls._from_named(named, device)

    def merge(self, other: "FeatureSubspace") -> Self:
        """Return the summary of the rows of both.

        Parameters
        ----------
        other : FeatureSubspace
            Of the same features.

        Returns
        -------
        subspace : FeatureSubspace
            A new one; neither of the two changes.
        """
        if not isinstance(other, FeatureSubspace):
            raise TypeError(
                f"other must be a FeatureSubspace, not {type(other).__name__}. Pass "
                "rows through FeatureSubspace.from_array first."
            )
        self._check_columns(other.n_features, other.feature_names, "other")
        summary = combine([self._summary, other._summary], cpu_backend(0))
        return type(self)(summary, self.feature_names or other.feature_names)

    def spectrum(self, *, intercept: bool = False) -> HostArray:
        """Return the singular values of the rows that lie above their rounding.

        Parameters
        ----------
        intercept : bool, default=False
            Whether to add a column of ones, as LLBoost does for a head that has an
            intercept.

        Returns
        -------
        singular_values : ndarray of shape (numerical_rank,)
            In falling order.
        """
        return self._directions(cpu_backend(0), bool(intercept)).spectrum.copy()

    @property
    def n_samples(self) -> int:
        """The number of rows summarised."""
        return self._summary.n_samples

    @property
    def n_features(self) -> int:
        """Their number of columns."""
        return self._summary.rows.shape[1]

    @classmethod
    def _from_named(cls, named: Iterable[tuple[str, Any]], device: str) -> Self:
        """Summarise batches, each of which comes with its name in error messages."""
        named = iter(named)
        if (first := next(named, None)) is None:
            raise ValueError(_NO_ROWS)
        names: list[tuple[str, ...]] = []
        with backend_near(first[1], device) as backend:
            parts = _consistent_blocks(chain([first], named), names, backend)
            return cls(combine(parts, backend), *names)

    def _directions(self, backend: Backend, intercept: bool) -> Subspace:
        """Return all the directions of the rows, found once for each device."""
        key = backend.name, intercept
        if key not in self._found:
            self._found[key] = find_subspace(self._summary, backend, intercept)
        return self._found[key]

    def _check_columns(self, width: int, names: Any, what: str) -> None:
        own = self.n_features, self.feature_names
        _check_same_columns(what, (width, names), "the FeatureSubspace", own)

    def __repr__(self) -> str:
        sizes = f"n_samples={self.n_samples}, n_features={self.n_features}"
        return f"{type(self).__name__}({sizes})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self._summary), "feature_names": self.feature_names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        names = fields.pop("feature_names")
        vars(self).update(_summary=Summary(**fields), feature_names=names, _found={})


def _consistent_blocks(
    named: Iterable[tuple[str, Any]], names: list[tuple[str, ...]], backend: Backend
) -> Iterator[Summary]:
    """Read batches that must have the same columns; the first names go in ``names``."""
    width, n_rows, n_entries = 0, 0, 0
    for name, batch in named:
        for index, part in enumerate(block_summaries(batch, name, backend)):
            if index == 0:
                width = width or part.rows.shape[1]
                if (own := column_names(batch)) and not names:
                    names.append(own)
                expected = width, names[0] if names else None
                columns = part.rows.shape[1], own
                _check_same_columns(name, columns, "the first batch", expected)
            n_rows += part.n_samples
            n_entries += count_entries(part.rows)
            check_subspace_fits(n_rows, width, n_entries, backend)
            yield part
    if n_rows == 0:
        raise ValueError(_NO_ROWS)


def _check_same_columns(
    name: str, columns: tuple[int, Any], other: str, expected: tuple[int, Any]
) -> None:
    """Raise unless the widths agree, and the names too where both have them."""
    (width, names), (expected_width, expected_names) = columns, expected
    if width != expected_width:
        raise ValueError(
            f"{name} has {width} features, but {other} has {expected_width}. Give rows "
            "of the same features."
        )
    if names is not None and expected_names not in (None, tuple(names)):
        raise ValueError(
            f"{name} has other column names than {other}, or another order. Select the "
            "same columns in the same order."
        )
