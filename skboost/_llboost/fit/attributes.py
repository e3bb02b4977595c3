"""From a model and rows in their roles to the attributes of a fitted estimator."""

from dataclasses import replace
from typing import Any

import numpy as np

from skboost._llboost.data.samples import Sample
from skboost._llboost.data.settings import Settings
from skboost._llboost.data.split import Roles
from skboost._llboost.data.targets import Task
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.fit.length_scale import kernel_head
from skboost._llboost.fit.messages import explain
from skboost._llboost.fit.patch import Outcome, boost
from skboost._llboost.heads import wrappers
from skboost._llboost.heads.base import Head
from skboost._llboost.heads.columns import check_scaled_alike
from skboost._llboost.heads.linear.head import LastStep
from skboost._llboost.heads.linear.new_classes import with_classes
from skboost._llboost.links.base import DecisionLink
from skboost._warnings import warn
from skboost.exceptions import HeadKeptWarning


def fit_attributes(
    model: Any, roles: Roles, task: Task, settings: Settings
) -> dict[str, Any]:
    """Fit the head unless it is frozen, boost it, and say so if that did nothing."""
    protected, new = roles.protected, roles.new
    if not settings.uses_protect:
        assert isinstance(protected, Sample)
        if not wrappers.is_frozen(model) and settings.new_classes == "error":
            task.check_compatible(protected.y, new.y)
        model = wrappers.fit_clone(unfitted := model, protected)
    grown = (
        with_classes(model, new, protected) if settings.new_classes == "add" else None
    )
    head = _head_of(model if grown is None else grown, protected, new, settings)

    outcome = boost(head, settings)

    # Rows of a new class cannot be right, and those of a split were not picked.
    if new.must_fix is None and grown is None and roles.mask is None:
        _warn_if_all_wrong(head, outcome)
    if outcome.status not in ("boosted", "zero_gamma"):
        hint = " If rows of a new class are protected, take them out."
        warn(
            explain(head, settings, outcome) + hint * (grown is not None),
            HeadKeptWarning,
        )
    mask = roles.mask
    unused = outcome.status == "no_direction" and not new.marks("must_fix").any()
    if unused and mask is not None and roles.whole is not None:
        # The rows that were set aside were of no use, so the head gets them too.
        head = _head_of(
            wrappers.fit_clone(unfitted, roles.whole), roles.whole, new, settings
        )
        checked = replace(outcome.checked, model=head.boosted(None))
        outcome, mask = replace(outcome, checked=checked), np.zeros_like(mask)
    return _attributes(head, outcome, settings) | {"validation_mask_": mask}


def _head_of(
    model: Any, protected: Sample | FeatureSubspace, new: Sample, settings: Settings
) -> Head:
    if settings.kernel is not None:
        assert isinstance(protected, Sample)
        return kernel_head(model, protected, new, settings)
    head = LastStep(model, protected, new, settings)
    if settings.uses_protect:
        check_scaled_alike(head)
    return head


def _warn_if_all_wrong(head: Head, outcome: Outcome) -> None:
    sample, link, n_outputs = head.new.sample, outcome.link, len(head.weights)
    if not isinstance(link, DecisionLink):
        return
    labels = link.targets(head.encode(sample.y), n_outputs)
    if (link.decide(head.scores(head.new)) != labels).any(axis=0).all():
        warn(
            "The head is wrong on every new row. Rows that were picked for being wrong "
            "are no fair sample, and learning from them can do harm. To correct just "
            "these, pass must_fix=True."
        )


def _attributes(head: Head, outcome: Outcome, settings: Settings) -> dict[str, Any]:
    checked, guarantee, step = (
        outcome.checked,
        outcome.guarantee,
        outcome.checked.perturbation,
    )
    chose_none = step is None and settings.gamma == "auto"
    step = np.zeros_like(head.weights) if step is None else step
    attributes = {
        "estimator_": checked.model,
        "status_": outcome.status,
        "perturbation_": step,
        "gamma_": 0.0 if chose_none else outcome.found.gamma,
        "rank_": guarantee.held.basis.size,
        "spectrum_": guarantee.spectrum,
        "device_": outcome.device,
        "n_iter_": outcome.found.n_iter,
        "baseline_score_": outcome.baseline_score,
        "best_score_": outcome.best_score,
        "search_results_": outcome.found.table,
        "train_drift_": checked.findings.drift,
    } | head.attributes(step)
    if head.classes is None:
        return attributes
    return attributes | {
        "classes_": getattr(checked.model, "classes_", head.classes),
        "preserve_": "labels" if guarantee.keeps_labels else "outputs",
        "n_flips_": checked.findings.n_flips,
    }
