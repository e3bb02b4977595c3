"""From a model and rows in their roles to the attributes of a fitted estimator."""

import math
from typing import Any

import numpy as np

from skboost._llboost.data.samples import Sample
from skboost._llboost.data.settings import Settings
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.fit import messages
from skboost._llboost.fit.change_rate import Holdout, hold_back
from skboost._llboost.fit.convex import ConvexSolver
from skboost._llboost.fit.dispatch import Method
from skboost._llboost.fit.harm import check_harm
from skboost._llboost.fit.job import Job
from skboost._llboost.fit.patch import find_patch
from skboost._llboost.fit.scoring import DistinctRows, Scorer
from skboost._llboost.fit.solve import Patch, Solver
from skboost._llboost.heads.categories import check_new_categories
from skboost._llboost.heads.linear.new_classes import with_classes
from skboost._warnings import warn
from skboost.exceptions import ConflictError, HeadKeptWarning

TRIAL_COLUMNS = ("gamma", "validation_score", "out_of_fold_score", "out_of_fold_loss")
WITHOUT_HOLDOUT = dict.fromkeys(("change_rate_", "change_rate_bound_", "change_path_"))


def fit_attributes(
    model: Any,
    protected: Sample | FeatureSubspace,
    new: Sample,
    method: Method,
    settings: Settings,
    holdout: Any,
    *,
    picked: bool = True,
) -> dict[str, Any]:
    """Patch a fitted model, and say so if that did nothing.

    ``picked`` says that the user chose the new rows, and not a split.
    """
    adds = settings.new_classes == "add"
    grown = with_classes(model, new, protected) if adds else None
    head = method.head.of(model if grown is None else grown, protected, new, settings)
    if picked and isinstance(protected, Sample):
        check_new_categories(model, protected.X, new.X)
    kind = method.solver_for(head)
    with kind.backend(head, settings) as backend:
        solver = kind(Job.of(head, settings, backend))
        unseen = None if holdout is None else Holdout(solver.job, *holdout)
        (solver, patch), rates = (
            _solve(solver, may_be_picked=picked and grown is None),
            WITHOUT_HOLDOUT,
        )
        if unseen is not None:
            patch, rates = hold_back(solver, patch, unseen)
        if patch.status not in ("boosted", "zero_gamma"):
            hint = " If rows of a new class are protected, take them out."
            cause = messages.why_kept(solver, patch)
            warn(cause + hint * (grown is not None), HeadKeptWarning)
        attributes = _attributes(solver, patch) | rates
        del solver, unseen  # so that what they hold on a GPU can be given back
    return attributes


def _solve(solver: Solver, *, may_be_picked: bool) -> tuple[Solver, Patch]:
    """Find a patch; if fixes fail on rescaled columns, try the columns as they are.

    Rescaling makes a nearly constant column, such as a saturated unit of a network,
    look as cheap as any other. Its weight can then be too large for float32.
    """

    def with_patch(solver: Solver) -> tuple[Solver, Patch]:
        check_harm(solver.job, patch := find_patch(solver), may_be_picked=may_be_picked)
        return solver, patch

    try:
        return with_patch(solver)
    except ConflictError:
        if solver.guarantee.units is None:
            raise
    return with_patch(ConvexSolver(solver.job, rescale=False))


def _attributes(solver: Solver, patch: Patch) -> dict[str, Any]:
    job, head, guarantee = solver.job, solver.job.head, solver.guarantee
    scorer = job.scorer
    if job.has_evidence and head.new.sample.marks("must_fix").any():
        every_row = DistinctRows.of(head, head.new)
        scorer = Scorer(head, every_row, job.link, scorer.scoring, job.backend)
    best = scorer.baseline if patch.step is None else scorer.of_model(patch.step)
    width = len(TRIAL_COLUMNS)
    trials = np.array([(*row, *[math.nan] * width)[:width] for row in patch.trials])
    own, gamma = head.attributes(patch.step), job.gamma
    if gamma is None:  # the random solver's sphere is larger than its projected step
        norm = float(np.linalg.norm(own["perturbation_"]))
        gamma = patch.gamma if patch.gamma and patch.step is not None else norm
    attributes = {
        "estimator_": patch.model,
        "status_": patch.status,
        "gamma_": gamma,
        "rank_": guarantee.rank,
        "spectrum_": guarantee.spectrum,
        "device_": job.backend.name,
        "n_iter_": patch.n_iter,
        "baseline_score_": scorer.baseline,
        "best_score_": best,
        "search_results_": dict(zip(TRIAL_COLUMNS, trials.T.copy(), strict=True)),
        "train_drift_": patch.findings.drift,
        "n_trees_": 0,
        "rules_": (),
    } | own
    if head.classes is None:
        return attributes
    return attributes | {
        "classes_": getattr(patch.model, "classes_", head.classes),
        "preserve_": "labels" if guarantee.keeps_labels else "outputs",
        "n_flips_": patch.findings.n_flips,
    }
