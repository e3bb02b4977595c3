"""Each fix as a rule that a reviewer can read."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, repr=False)
class Condition:
    """One test of a column. A missing value passes it only if ``or_missing``.

    ``operator`` is "<=" or ">" for a number, "in" or "not in" for some categories,
    and "is" or "is not" for None, which stands for a missing value.
    """

    column: str
    operator: str
    value: Any
    or_missing: bool = False

    def __repr__(self) -> str:
        operator, value = self.operator, self.value
        if value is None:
            return f"{self.column} {operator} missing"
        if isinstance(value, tuple) and len(value) == 1:
            operator, value = "==" if operator == "in" else "!=", value[0]
        text = f"{self.column} {operator} {value!r}"
        if self.operator == "not in":
            return text if self.or_missing else f"({text} and not missing)"
        return f"({text} or missing)" if self.or_missing else text


@dataclass(frozen=True, repr=False)
class Rule:
    """Where all the ``conditions`` hold, the score rises by ``change``.

    ``position`` is that of the fixed row among the new rows. With several scores,
    ``change`` maps each class or output that moves to its change. A row that was right
    without a rule has no conditions, and the change 0.
    """

    position: int
    conditions: tuple[Condition, ...]
    change: float | dict[Any, float]

    def __repr__(self) -> str:
        if not self.change:
            return f"row {self.position}: right without a rule"
        if isinstance(self.change, dict):
            effect = ", ".join(
                f"score of {k!r} {v:+.4g}" for k, v in self.change.items()
            )
        else:
            effect = f"score {self.change:+.4g}"
        where = " and ".join(map(str, self.conditions)) or "always"
        return f"row {self.position}: {effect} {'if ' * bool(self.conditions)}{where}"


class Rules(list[Rule]):
    """A list that prints one rule a line."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "[]"
