"""Why a fit kept the head, and the settings under which it would not."""

import math
from dataclasses import replace
from typing import Any

from skboost._llboost.arrays.rows import count_entries
from skboost._llboost.constraints.outputs import KeepOutputs
from skboost._llboost.data.settings import Settings
from skboost._llboost.fit.patch import Outcome, boost
from skboost._llboost.fit.solve import starting_gamma
from skboost._llboost.heads.base import Head
from skboost._llboost.solvers.convex.selection import MIN_GROUPS

# Advice is tried out before it is given, on jobs with at most this many terms.
SMALL_JOB = 5e6
MAX_TRIALS = 5
EFFECTS = {
    "rank": "lets the protected outputs move",
    "preserve": "keeps their labels, but not their scores",
    "solver": "needs no lucky draw",
    "gamma": "sets the size of the step by hand (so test it on other rows)",
    "scoring": "counts any fall of the loss as a gain",
}


def explain(head: Head, settings: Settings, outcome: Outcome) -> str:
    """Return the text of the warning for an outcome that kept the head."""
    cause = _cause(head, settings, outcome)
    changes = _working_changes(head, settings, outcome)
    if not changes:
        return f"{cause} {_last_resort(head, outcome)}"
    named = ", ".join(f"{name}={value!r}" for name, value in changes.items())
    effects = dict(EFFECTS)
    if "preserve" in changes:
        del effects["rank"]
    if changes.get("gamma") == "auto":
        effects["gamma"] = "chooses the size of the step"
    told = ", and ".join(effects[name] for name in changes if name in effects)
    more = ""
    if outcome.status == "no_direction" and head.protected.subspace is None:
        more = " Or keep them with kernel='laplacian', or limit that with max_drift."
    return f"{cause} Try {named}, which {told}.{more}"


def _cause(head: Head, settings: Settings, outcome: Outcome) -> str:
    kept, found = "so the head is kept", outcome.found
    if outcome.status == "no_direction":
        if head.held is not None:
            return f"The new rows are copies of protected ones, {kept}."
        held, width = outcome.guarantee.held.basis.size, head.weights.shape[1]
        return (
            f"Nothing is left to search, {kept}: the {held} protected directions (of "
            f"{width}) span the new rows."
        )
    if outcome.status == "weak_evidence":
        evidence = found.evidence
        assert evidence is not None
        if evidence.n_groups < MIN_GROUPS:
            return (
                f"The new rows form {evidence.n_groups} distinct row(s) or group(s), "
                f"and choosing gamma needs {MIN_GROUPS}, {kept}."
            )
        if not evidence.gain:
            return f"No step lowers the held-out loss of {evidence.loss:.3g}, {kept}."
        return (
            f"The evidence for any step is weak, {kept}: at best the held-out loss of "
            f"{evidence.loss:.3g} falls by {evidence.gain:.2g}, with a standard error "
            f"of {evidence.error:.2g}. More new rows would tell."
        )
    if (rejected := outcome.checked.rejected) is not None:
        if KeepOutputs in rejected.broken or not rejected.n_flips:
            drift = rejected.drift
            return f"Rounding would move a protected output by {drift:.3g}, {kept}."
        n_flips = rejected.n_flips
        return f"Every step found would flip {n_flips} tied protected row(s), {kept}."
    if math.isnan(outcome.baseline_score):
        return f"The scorer gives NaN on the new rows, {kept}."
    if head.new.sample.marks("must_fix").all():
        return f"All rows of must_fix are right already, {kept}."
    return (
        f"No step found scores above the head's {outcome.baseline_score:.4g} on the "
        f"new rows, {kept}."
    )


def _last_resort(head: Head, outcome: Outcome) -> str:
    if outcome.status == "no_direction" and not outcome.guarantee.held.basis.size:
        return (
            "Give other rows, or max_drift."
            if head.held
            else "Give rows that are not all zero."
        )
    if outcome.status == "rounding":
        return "Standardise the features, use float64, or protect no tied rows."
    return "No other setting that was tried helps. Give rows that the head gets wrong."


def _working_changes(
    head: Head, settings: Settings, outcome: Outcome
) -> dict[str, Any]:
    """Follow each outcome's remedy until one boosts; nothing if none does."""
    if head.new.sample.marks("must_fix").all():
        return {}
    n_entries = sum(
        count_entries(rows.all_features) for rows in (head.protected, head.new)
    )
    if settings.solver == "random" or n_entries * len(head.weights) > SMALL_JOB:
        return _untried_changes(head, settings, outcome)
    changes: dict[str, Any] = {}
    for _ in range(MAX_TRIALS):
        if not (more := _remedy(head, replace(settings, **changes), outcome, changes)):
            break
        changes |= more
        outcome = boost(head, replace(settings, **changes, verbose=0))
        if outcome.status == "boosted":
            return changes
    return {}


def _untried_changes(
    head: Head, settings: Settings, outcome: Outcome
) -> dict[str, Any]:
    """Return changes that need no trial: within a given gamma, the loss must fall."""
    changes = _remedy(head, settings, outcome, {})
    if settings.solver == "random" and outcome.status != "no_direction":
        changes = {"solver": "convex"} | changes
    if outcome.status in ("weak_evidence", "no_gain"):
        if _is_unset(head, settings.gamma):
            changes["gamma"] = _modest_gamma(head, outcome)
        changes |= _loss_as_scorer(settings, outcome)
    return changes


def _remedy(
    head: Head, settings: Settings, outcome: Outcome, tried: dict[str, Any]
) -> dict[str, Any]:
    """Return the next change to try."""
    if outcome.status == "no_direction":
        if not outcome.guarantee.held.basis.size:
            return {}
        if head.classes is None or head.protected.subspace is not None:
            return {"rank": 0}
        return {"preserve": "labels"} | (
            {} if settings.rank is None else {"rank": None}
        )
    if outcome.status == "rounding":
        modest = _modest_gamma(head, outcome)
        return {"gamma": min(modest, _rounded(outcome.found.gamma / 100))}
    if math.isnan(outcome.baseline_score):
        return {"scoring": None}
    if outcome.status == "weak_evidence":
        return {"gamma": _modest_gamma(head, outcome)}
    if (
        "gamma" not in tried
        and settings.gamma != "auto"
        and _is_unset(head, settings.gamma)
    ):
        return {"gamma": "auto"}
    if scoring := _loss_as_scorer(settings, outcome):
        return scoring
    return {
        "gamma": _rounded(10 * max(outcome.found.gamma, _modest_gamma(head, outcome)))
    }


def _is_unset(head: Head, gamma: float | str) -> bool:
    """Tell whether ``gamma`` is "auto", or too small to tell from no step at all."""
    return (
        gamma == "auto"
        or starting_gamma(head, gamma) < starting_gamma(head, "auto") / 100
    )


def _modest_gamma(head: Head, outcome: Outcome) -> float:
    """Return the least gamma tried that beat the head on the new rows, or "scale"."""
    gains = [row[0] for row in outcome.found.rows if row[1] > outcome.baseline_score]
    scale = starting_gamma(head, "auto")
    usable = outcome.found.evidence is not None and any(gains)
    return _rounded(max(min(filter(None, gains)), scale / 100) if usable else scale)


def _loss_as_scorer(settings: Settings, outcome: Outcome) -> dict[str, Any]:
    link = outcome.link
    if link.scoring is None:  # a step is judged by the loss already, unless asked
        return {} if settings.scoring is None else {"scoring": None}
    scoring = link.scoring if settings.scoring is None else settings.scoring
    return (
        {"scoring": link.loss_scoring}
        if link.loss_scoring not in (None, scoring)
        else {}
    )


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
