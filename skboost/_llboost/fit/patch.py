"""The loop: solve, verify on the real model, add the rows that broke, and repeat."""

import math
from dataclasses import replace

from skboost._llboost.constraints.outputs import KeepOutputs
from skboost._llboost.fit.solve import Patch, Solver
from skboost._llboost.fit.verify import unchanged, verify

# The shares of a step that are tried. The first few only round it another way.
LENGTHS = (1 - 1e-6, 1 - 1e-5, 1 - 1e-4, 0.999, 0.99, 0.9, 0.7, 0.5, 0.25, 0.1, 0.01)


def find_patch(solver: Solver) -> Patch:
    """Return a better model that keeps every promise, or else a copy of the user's."""
    patch = _learn(solver)
    patch = replace(patch, learned=patch.step)
    return keep_promises(solver, patch if solver.job.fix is None else solver.fix(patch))


def keep_promises(solver: Solver, patch: Patch) -> Patch:
    """Build the user's model, and change the step until that keeps every promise.

    On the rows that it has seen, a solver keeps them in exact sums. Shortening its step
    is for ties, for rounding in the model's own precision, and for what the head hid.
    """
    job, lengths, step, rejected = solver.job, iter(LENGTHS), patch.step, None
    while step is not None:
        model = job.head.patched(step)
        findings = verify(solver, model, step)
        if not findings.broken:
            return replace(patch, step=step, model=model, findings=findings)
        if rejected is None and (again := solver.add(patch, findings)):
            patch, step = again, again.step
        else:
            rejected, length = findings, next(lengths, None)
            if length is None or {KeepOutputs, type(job.fix)} & set(findings.broken):
                break  # a shorter step would not help
            assert patch.step is not None
            step = length * patch.step
        if job.fix is None and not job.judge.gains(step):
            break
    reason = "rounding" if rejected else patch.reason
    return unchanged(solver, replace(patch, reason=reason, rejected=rejected))


def _learn(solver: Solver) -> Patch:
    """Search on the new rows, and keep the step only if the judge likes it better."""
    job = solver.job
    nothing = Patch(trials=[(0.0, job.scorer.baseline)])
    if not solver.has_room:
        return replace(nothing, reason="no_direction")
    if job.gamma == 0:
        return replace(nothing, reason="zero_gamma")
    if math.isnan(job.scorer.baseline) or not job.has_evidence:
        return nothing
    patch = solver.learn()
    if patch.step is None and patch.evidence is not None and patch.evidence.loss > 0:
        return replace(patch, reason="weak_evidence")
    return patch if job.judge.gains(patch.step) else replace(patch, step=None)
