"""Rules as plain data: what they cover, how they print, and their JSON.

Nothing here knows a model. ``wording`` makes rules of boxes, and ``rule_trees`` makes
trees of rules.
"""

import datetime
import json
import math
import operator
import re
from collections import Counter
from collections.abc import (
    Callable,
    Collection,
    Hashable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from difflib import get_close_matches
from functools import cache
from importlib import import_module
from numbers import Real
from typing import Any, Self
from uuid import UUID

import numpy as np

from skboost._llboost.models.columns import arranged, cells_of, is_missing
from skboost._llboost.models.origins import numbered
from skboost._migrations import MigratesOnLoad
from skboost._utils.backend import HostArray
from skboost._utils.containers import as_dense, column_names

JSON_VERSION = 1
MAX_RULES, MAX_CONDITIONS = 10_000, 1_000
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
OPERATORS = (*COMPARISONS, "in", "not in", "==", "!=", "is", "is not")


@dataclass(frozen=True, repr=False)
class Condition:
    """One test of a column, as part of a :class:`Rule`.

    Parameters
    ----------
    column : str or int
        Its name, or its position. The columns of an array are named "x0", "x1" and on.
    operator : str
        "<", "<=", ">" or ">=" for a number; "in" or "not in" for several values;
        "==" or "!=" for one, which is stored as "in" or "not in"; and "is" or "is not"
        for None, which stands for a missing value.
    value : object
        What the column is compared with, in its own units.
    or_missing : bool, default=False
        Whether a missing value passes too.

    Examples
    --------
    >>> from skboost import Condition
    >>> Condition("age", "<", 21, or_missing=True)
    (age < 21 or missing)
    """

    column: str | int
    operator: str
    value: Any
    or_missing: bool = False

    def __post_init__(self) -> None:
        name, value = self.operator, _plain(self.value)
        if type(_plain(self.column)) not in (str, int):
            raise ValueError(f"A column is a name or a position, not {self.column!r}.")
        if name not in OPERATORS:
            raise ValueError(f"The operator {name!r} is none of {OPERATORS}.")
        if not isinstance(self.or_missing, bool | np.bool_):
            raise ValueError(f"or_missing is true or false, not {self.or_missing!r}.")
        if name in ("==", "!="):
            name, value = "in" if name == "==" else "not in", (value,)
        if name in COMPARISONS:
            wanted, right = "a finite number", _is_finite(value)
        elif name in ("is", "is not"):
            wanted, right = "None, for a missing value", value is None
        else:
            wanted = "a list of one or more values, of which none is missing"
            right = isinstance(value, tuple) and all(map(_is_category, value))
            right = right and bool(value or name == "not in")
        if not right:
            raise ValueError(
                f"{self.column} {self.operator} takes {wanted}, not {self.value!r:.80}."
            )
        missing = name == "is" if value is None else bool(self.or_missing)
        vars(self).update(
            column=_plain(self.column), operator=name, value=value, or_missing=missing
        )

    def passes(self, values: HostArray) -> HostArray:
        """Mark the values that pass: floats with NaN, or objects with None."""
        missing = np.equal(values, None) if values.dtype == object else np.isnan(values)  # type: ignore[call-overload]
        if self.value is None:
            passed = np.full(len(values), self.operator == "is not")
        elif self.operator in COMPARISONS:
            passed = COMPARISONS[self.operator](values.astype(float), self.value)
        else:
            listed = set(self.value)
            passed = np.array([value in listed for value in values.tolist()], bool)
            passed ^= self.operator == "not in"
        return np.where(missing, self.or_missing, passed)

    def __repr__(self) -> str:
        name, value = self.operator, self.value
        column = self.column if isinstance(self.column, str) else f"x{self.column}"
        if value is None:
            return f"{column} {name} missing"
        if isinstance(value, tuple) and len(value) == 1:
            name, value = "==" if name == "in" else "!=", value[0]
        text = f"{column} {name} {value!r}"
        if self.operator == "not in":
            return text if self.or_missing else f"({text} and not missing)"
        return f"({text} or missing)" if self.or_missing else text


@dataclass(frozen=True, repr=False)
class Rule(MigratesOnLoad):
    """Where all the conditions hold, a model's score rises by ``change``.

    Parameters
    ----------
    conditions : sequence of Condition
        At most 1,000. With none the rule always holds, unless its change is 0: that is
        how ``rules_`` lists a row that was right without a rule, and it covers nothing.
    change : float or dict
        In the units of the model's score: the second class's log-odds, a regressor's
        prediction, or under a log link its logarithm. With several scores, a dict from
        each class or output that moves to its change.
    name : object, default=None
        A fix is named by its row's label in a pandas index, or else by its position.
    position : int, default=None
        The position of the row that it fixes, among the new rows of its fit.

    Examples
    --------
    >>> from skboost import Condition, Rule
    >>> Rule([Condition("age", "<", 21)], -20, name="too young")
    too young: score -20 if age < 21
    """

    conditions: Sequence[Condition]
    change: float | dict[Any, float]
    _: KW_ONLY
    name: Any = None
    position: int | None = None

    def __post_init__(self) -> None:
        conditions, change = _plain(self.conditions), self.change
        if not isinstance(conditions, tuple) or not all(
            isinstance(each, Condition) for each in conditions
        ):
            raise ValueError("conditions must be a list of skboost.Condition.")
        _check_count(len(conditions), MAX_CONDITIONS, "conditions in a rule")
        several = isinstance(change, Mapping)
        parts = dict(change) if isinstance(change, Mapping) else {None: change}
        if not all(map(_is_finite, parts.values())):
            raise ValueError(
                "change is a finite number, or a dict from classes to such numbers, "
                f"not {change!r:.80}."
            )
        if type(position := _plain(self.position)) not in (int, type(None)):
            raise ValueError(f"position is a whole number, not {position!r:.80}.")
        parts = {_plain(key): float(value) for key, value in parts.items()}
        vars(self).update(
            conditions=conditions, change=parts if several else parts[None]
        )
        vars(self).update(name=_plain(self.name), position=position)

    @property
    def is_placeholder(self) -> bool:
        """Whether it only records that a row was right without a rule."""
        return not (self.conditions or self.change)

    def __repr__(self) -> str:
        label = f"{'row ' * (self.position is not None)}{self.name}: "
        label *= self.name is not None
        if self.is_placeholder:
            return f"{label}right without a rule"
        where = " and ".join(map(str, self.conditions))
        return f"{label}{describe_change(self)} {f'if {where}' if where else 'always'}"


class Rules(list[Rule]):
    """A list of :class:`Rule`, which prints one rule a line.

    This is the type of a fitted estimator's ``rules_``. Whatever takes rules also takes
    a plain list of at most 10,000.

    Examples
    --------
    >>> from skboost import Condition, Rule, Rules
    >>> rules = Rules([Rule([Condition("x0", ">", 1.5)], 0.5, name="large")])
    >>> rules.covers([[1.0], [2.0]])
    array([[False],
           [ True]])
    >>> Rules.from_json(rules.to_json())
    large: score +0.5 if x0 > 1.5
    """

    def covers(self, X: Any) -> HostArray:
        """Mark the rows that pass each rule's conditions.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows with the columns that the rules name.

        Returns
        -------
        covered : ndarray of bool, of shape (n_samples, n_rules)
            Whether each rule covers each row.
        """
        table = arranged(X, None)
        names = list(column_names(X) or numbered(table.shape[1]))

        @cache
        def column(j: int) -> HostArray:
            part = as_dense(table[:, [j]])
            values = part if isinstance(part, np.ndarray) else part.to_numpy()
            # Floats would round large whole numbers that are categories.
            if values.dtype.kind == "f":
                return values[:, 0]
            return np.fromiter(cells_of(part, 0), object)

        covered = np.zeros((table.shape[0], len(self)), dtype=bool)
        for k, rule in enumerate(self):
            rows = np.arange(0 if rule.is_placeholder else table.shape[0])
            with naming(rule, k):
                for condition in rule.conditions:
                    values = column(names.index(find_column(condition.column, names)))
                    rows = rows[condition.passes(values[rows])]
            covered[rows, k] = True
        return covered

    def to_json(self) -> str:
        """Return the rules as indented JSON, which holds no rows.

        Returns
        -------
        text : str
            What :meth:`from_json` reads back, bit for bit.
        """
        rules = []
        for k, rule in enumerate(as_rules(self)):
            change: Any = rule.change
            with naming(rule, k):
                fields = {
                    "name": rule.name,
                    "position": rule.position,
                    "change": tuple(change.items())
                    if isinstance(change, dict)
                    else change,
                }
                conditions = [
                    {key: _encode(value) for key, value in vars(each).items()}
                    for each in rule.conditions
                ]
                encoded = {key: _encode(value) for key, value in fields.items()}
            rules.append(encoded | {"conditions": conditions})
        return json.dumps({"version": JSON_VERSION, "rules": rules}, indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read rules that :meth:`to_json` wrote, or that were edited by hand.

        Parameters
        ----------
        text : str or bytes
            The content of the file.

        Returns
        -------
        rules : Rules
            In the order of the file. An error names the rule and the cause.
        """
        if not isinstance(text, str | bytes):
            raise TypeError("from_json takes a file's content: give path.read_bytes().")
        try:
            document = json.loads(text, object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"The rules are not valid JSON: {error}") from error
        version, stored = _fields(document, "version", "rules").values()
        if version != JSON_VERSION:
            raise ValueError(
                f"The rules have version {version!r}, and this skboost reads version "
                f"{JSON_VERSION}. If a later skboost wrote them, upgrade."
            )
        _check_count(len(stored := _listed(stored, "rules")), MAX_RULES, "rules")
        rules = cls()
        for k, entry in enumerate(stored):
            with naming(entry, k):
                rules.append(_read_rule(entry))
        return rules

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "[]"


def as_rules(rules: Any) -> Rules:
    """Return the user's list of rules as ``Rules``, or raise."""
    if isinstance(rules, list | tuple):
        _check_count(len(rules), MAX_RULES, "rules")
        if all(isinstance(rule, Rule) for rule in rules):
            return Rules(rules)
    raise ValueError(
        "rules must be a list of skboost.Rule. Read a file with Rules.from_json."
    )


def describe_change(rule: Rule) -> str:
    """Return a rule's change in words."""
    if not isinstance(rule.change, dict):
        return f"score {rule.change:+.4g}"
    return ", ".join(f"score of {k!r} {v:+.4g}" for k, v in rule.change.items())


def title(rule: Any, index: int) -> str:
    """Return what a message calls a rule, or its entry in the JSON."""
    name = rule.get("name") if isinstance(rule, dict) else getattr(rule, "name", None)
    return f"rule {f'{name!r:.80} ' * (name is not None)}at index {index}"


@contextmanager
def naming(rule: Any, index: int) -> Iterator[None]:
    """Say in any error which rule it is about."""
    try:
        yield
    except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"In the {title(rule, index)}: {error}") from error


def find_column(
    column: str | int, names: Sequence[str], others: Collection[str] = ()
) -> str:
    """Return the one of ``names``, or of ``others``, that a condition means."""
    # LightGBM stores its names with underscores for spaces.
    for name in str(column), str(column).replace(" ", "_"):
        if isinstance(column, str) and (name in others or name in names):
            return name
    digits = re.fullmatch(
        r"x(\d+)", f"x{column}" if isinstance(column, int) else column
    )
    if digits and int(digits[1]) < len(names):
        return names[int(digits[1])]
    near = get_close_matches(str(column), [*names, *others], 5, 0.0)
    raise ValueError(f"There is no column {column!r}. The nearest names are {near}.")


def _plain(value: Any) -> Any:
    """Turn NumPy's scalars into Python's, and any collection into a tuple."""
    if isinstance(value, list | tuple | set | frozenset | range | np.ndarray):
        return tuple(map(_plain, value))
    if isinstance(value, np.datetime64 | np.timedelta64):  # or nanoseconds become ints
        value = value.astype(f"{value.dtype.kind}8[us]")
    return value.item() if isinstance(value, np.generic) else value


def _is_finite(value: Any) -> bool:
    return (
        isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    )


def _is_category(value: Any) -> bool:
    return isinstance(value, Hashable) and not is_missing(value)


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise ValueError(f"There may be at most {most:,} {what}, not {count:,}.")


def _pandas(name: str) -> Callable[..., Any]:
    return lambda *arguments: getattr(import_module("pandas"), name)(*arguments)


# The types of category that JSON lacks, by the name of their class: how a value becomes
# arguments, and how those become the value. They are stored as {"type", "arguments"}.
_TYPES: dict[str, tuple[Callable[[Any], tuple[Any, ...]], Callable[..., Any]]] = {
    "float": (lambda v: (repr(v),), float),  # infinite
    "Decimal": (lambda v: (str(v),), Decimal),
    "bytes": (lambda v: (v.hex(),), bytes.fromhex),
    "date": (lambda v: (v.isoformat(),), datetime.date.fromisoformat),
    "time": (lambda v: (v.isoformat(),), datetime.time.fromisoformat),
    "datetime": (lambda v: (v.isoformat(),), datetime.datetime.fromisoformat),
    "timedelta": (lambda v: (v.days, v.seconds, v.microseconds), datetime.timedelta),
    "UUID": (lambda v: (str(v),), UUID),
    "Timestamp": (lambda v: (v.isoformat(),), _pandas("Timestamp")),
    "Timedelta": (lambda v: (v.isoformat(),), _pandas("Timedelta")),
    "Period": (lambda v: (str(v), v.freqstr), _pandas("Period")),
    "Interval": (lambda v: (v.left, v.right, v.closed), _pandas("Interval")),
}


def _encode(value: Any) -> Any:
    if isinstance(value := _plain(value), tuple):
        return list(map(_encode, value))
    if (
        value is None
        or isinstance(value, str | int)
        or (isinstance(value, float) and math.isfinite(value))
    ):
        return value
    if (kind := type(value).__name__) not in _TYPES:
        raise ValueError(f"JSON cannot hold a {kind}. Convert those values to text.")
    return {"type": kind, "arguments": _encode(_TYPES[kind][0](value))}


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    kind, arguments = _fields(value, "type", "arguments").values()
    if kind not in _TYPES:
        raise ValueError(f"The type {kind!r} is none of {list(_TYPES)}.")
    return _TYPES[kind][1](*_decode(_listed(arguments, "arguments")))


def _read_rule(entry: Any) -> Rule:
    fields = _fields(entry, "conditions", "change", name=None, position=None)
    stored = _listed(fields.pop("conditions"), "conditions")
    _check_count(len(stored), MAX_CONDITIONS, "conditions in a rule")
    conditions = []
    for each in stored:
        parts = _fields(each, "column", "operator", "value", or_missing=False)
        conditions.append(Condition(*map(_decode, parts.values())))
    change, name, position = map(_decode, fields.values())
    if isinstance(change, tuple):
        if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in change):
            raise ValueError("change is a number, or a list of [class, number] pairs.")
        change = _without_repeats(change)
    return Rule(conditions, change, name=name, position=position)


def _fields(entry: Any, *needed: str, **optional: Any) -> dict[str, Any]:
    """Return the values of a JSON object in this order, if it has just these keys."""
    keys = [*needed, *optional]
    if not isinstance(entry, dict):
        raise ValueError(f"Expected an object with the keys {keys}, not {entry!r:.80}.")
    if unknown := [key for key in entry if key not in keys]:
        raise ValueError(f"The key {unknown[0]!r} is none of {keys}.")
    if lacking := [key for key in needed if key not in entry]:
        raise ValueError(f"The key {lacking[0]!r} is missing.")
    return {key: (optional | entry)[key] for key in keys}


def _listed(value: Any, name: str) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"{name} must be a list, not {value!r:.80}.")
    return value


def _without_repeats(pairs: Sequence[tuple[Any, Any]]) -> dict[Any, Any]:
    """Return a dict. A key that stands twice would silently lose its first value."""
    if len(found := dict(pairs)) < len(pairs):
        twice = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"The key {twice!r} stands twice in {found!r:.120}.")
    return found
