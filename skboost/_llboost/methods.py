"""The one place that chooses a head and a solver, and runs them.

A *head* presents the user's model as scores that a step can be added to, and a *solver*
searches for that step. ``fit_attributes`` takes a fitted model and rows in their roles,
and returns the attributes of the fitted estimator.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from skboost._llboost.core import messages
from skboost._llboost.core.change_rate import Holdout, hold_back
from skboost._llboost.core.head import Head, Sample, Settings
from skboost._llboost.core.job import Job, Patch, Solver
from skboost._llboost.core.loop import solve
from skboost._llboost.core.scoring import DistinctRows, Scorer
from skboost._llboost.kernel.head import KernelHead
from skboost._llboost.linear.convex.solver import ConvexSolver, FewClassesSolver
from skboost._llboost.linear.feature_subspace import FeatureSubspace
from skboost._llboost.linear.head import LinearHead, with_classes
from skboost._llboost.linear.random_search import RandomSolver
from skboost._llboost.models.columns import (
    arranged,
    cells_of,
    likely_meant,
    own_categories,
)
from skboost._llboost.models.libraries import listed_values, read_objective
from skboost._llboost.models.origins import trace_columns
from skboost._llboost.models.wrappers import unwrap
from skboost._llboost.teacher import check_same_classes, taught
from skboost._llboost.trees.head import TreesHead
from skboost._llboost.trees.rules import Rules
from skboost._llboost.trees.solver import TreesSolver
from skboost._llboost.validation import uses_trees
from skboost._utils.containers import column_names, is_table
from skboost.exceptions import HeadKeptWarning, warn

SOLVERS: dict[str, type[Solver]] = {"convex": ConvexSolver, "random": RandomSolver}

TRIAL_COLUMNS = ("gamma", "validation_score", "out_of_fold_score", "out_of_fold_loss")
WITHOUT_HOLDOUT = dict.fromkeys(("change_rate_", "change_rate_bound_", "change_path_"))


@dataclass(frozen=True)
class Method:
    """The kinds of head and solver that patch a model."""

    head: type[Head]
    solver: type[Solver]

    @classmethod
    def of(cls, model: Any, parameters: dict[str, Any]) -> Self:
        """Choose them for a model, fitted or not, from the estimator's parameters."""
        if uses_trees(model, parameters):
            return cls(TreesHead, TreesSolver)
        head = LinearHead if parameters["kernel"] is None else KernelHead
        return cls(head, SOLVERS[parameters["solver"]])

    def solver_for(self, head: Head) -> type[Solver]:
        """Return the solver, or a form of it that costs less for this head."""
        few = self.solver is ConvexSolver and FewClassesSolver.suits(head)
        return FewClassesSolver if few else self.solver

    def settings(
        self, parameters: dict[str, Any], seed: int, data_gpu: int | None
    ) -> Settings:
        """Return what the parameters mean for these two."""
        own = {
            f.name: parameters[f.name] for f in fields(Settings) if f.name in parameters
        }
        if isinstance(parameters["protect"], FeatureSubspace):
            own["preserve"] = "outputs"  # labels need the rows
        if own["max_drift"] == 0:  # which only an exact null space can give
            own.update(max_drift=None, rank=None, preserve="outputs", zero_drift=True)
        if own["teacher"] is not None and own.get("preserve") == "auto":
            own["preserve"] = "labels"
        own["uses_protect"] = parameters["protect"] is not None
        own["in_passes"] = self.solver.reads_in_passes
        settings = Settings(**own, seed=seed, data_gpu=data_gpu)
        if settings.preserve == "auto" and self.head.always_has_room:
            preserve = "outputs" if settings.max_drift is None else "labels"
            return replace(settings, preserve=preserve)
        return settings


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
    if settings.teacher is not None:
        check_same_classes(settings.teacher, model)
    adds = settings.new_classes == "add"
    grown = with_classes(model, new, protected) if adds else None
    head = method.head.of(model if grown is None else grown, protected, new, settings)
    if picked and isinstance(protected, Sample):
        check_new_categories(model, protected.X, new.X)
    head.objective.check_rows(
        learns=settings.teacher is None and not new.marks("must_fix").all(),
        has_scorer=settings.scoring is not None,
        has_weights=new.weights is not None,
    )
    kind = method.solver_for(head)
    with kind.backend(head, settings) as backend:
        job, rates = Job.of(head, settings, backend), WITHOUT_HOLDOUT
        if settings.teacher is not None:
            job, picked = taught(job, settings.teacher, protected), False
        unseen = None if holdout is None else Holdout(job, *holdout)
        solver, patch = solve(kind(job), may_be_picked=picked and grown is None)
        if unseen is not None:
            patch, rates = hold_back(solver, patch, unseen)
        if patch.status not in ("boosted", "zero_gamma"):
            hint = " If rows of a new class are protected, take them out."
            cause = messages.why_kept(solver, patch)
            warn(cause + hint * (grown is not None), HeadKeptWarning)
        attributes = _attributes(solver, patch) | rates
        del solver, unseen, job  # so that what they hold on a GPU can be given back
    return attributes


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
        "rules_": Rules(),
        "_n_lasting_rules": 0,
    } | own
    if head.classes is None:
        return attributes
    return attributes | {
        "classes_": getattr(patch.model, "classes_", head.classes),
        "preserve_": "labels" if guarantee.keeps_labels else "outputs",
        "n_flips_": patch.findings.n_flips,
    }


def check_new_categories(model: Any, protected: Any, new: Any) -> None:
    """Raise for what looks like a typing error in a category of the new rows.

    Also warn of any category that a Pipeline's encoder cannot tell from other unknown
    ones, for a patch cannot either.
    """
    steps = unwrap(model).steps
    is_array = len(getattr(new, "shape", ())) == 2 and not hasattr(new, "nnz")
    if not (is_table(new) or (is_array and steps)):  # then nothing reads categories
        return
    names = getattr(steps[0], "feature_names_in_", None) if steps else None
    names = None if names is None else tuple(names)
    table, encoded = arranged(new, names), {}
    for origin in trace_columns(steps, table.shape[1], None):
        if origin.categories:
            encoded[min(origin.sources)] = origin.categories
    known = encoded
    if is_table(new) and not steps:
        layout = read_objective(unwrap(model).original).layout
        known = own_categories(layout, [table])

    lumped = []
    for j, values in known.items():
        name = (names or column_names(new) or range(table.shape[1]))[j]
        unknown = list(set(cells_of(table, j)) - {None, *values})
        for value in unknown:
            meant = likely_meant(value, [v for v in values if isinstance(v, str)])
            if meant and value not in cells_of(arranged(protected, names), j):
                raise ValueError(
                    f"A new row has {value!r} in column {name!r}, which the model does "
                    f"not take for its category {meant[0]!r}. Correct it, or if it is "
                    "a category of its own, give it a name that differs by more."
                )
        if unknown and j in encoded:
            lumped.append(f"{listed_values(unknown)} in column {name!r}")
    if lumped:
        warn(
            "The Pipeline's encoder does not know some categories of the new rows: "
            f"{'; '.join(lumped)}. It gives all unknown values the same features, so "
            "what the patch learns for them applies to every such value, typos too."
        )
