"""Every promise, checked on the model that the user gets."""

from dataclasses import replace
from typing import Any

from skboost._llboost.constraints.findings import Findings
from skboost._llboost.fit.conflicts import lost_to_rounding
from skboost._llboost.fit.solve import Patch, Solver
from skboost._llboost.heads.base import Step


def verify(solver: Solver, model: Any, step: Step | None) -> Findings:
    """Run a patched model on the protected rows, and on those that had to be fixed."""
    job, head = solver.job, solver.job.head
    findings = head.protected.compare(
        head, model, step, job.link, solver.promises, job.backend
    )
    if job.fix is None or job.fixed is None:
        return findings
    unfixed = head.compare(model, job.fixed.sample.X, job.link, [job.fix]).broken
    return replace(findings, broken=findings.broken | unfixed)


def unchanged(solver: Solver, patch: Patch) -> Patch:
    """Give the step up for a copy of the user's model, which is verified too."""
    job, model = solver.job, solver.job.head.patched(None)
    findings = verify(solver, model, None)
    if set(findings.broken) - {type(job.fix)}:
        raise ValueError(
            "A copy of the model gives the protected rows other outputs than the model "
            f"itself, by up to {findings.drift:.3g}, so nothing can be guaranteed. "
            "Switch off whatever is random in its transformers or layers."
        )
    if findings.broken:
        raise lost_to_rounding(job, findings, patch.rejected)
    return replace(patch, step=None, model=model, findings=findings)
