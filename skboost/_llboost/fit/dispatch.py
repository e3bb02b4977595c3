"""The one choice of a head and a solver, and the refusal of what they do not serve."""

from dataclasses import dataclass, replace
from typing import Any, Self

from skboost._llboost.data.settings import Settings
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.fit.convex import ConvexSolver
from skboost._llboost.fit.few_classes import FewClassesSolver
from skboost._llboost.fit.random_search import RandomSolver
from skboost._llboost.fit.solve import Solver
from skboost._llboost.fit.trees import TreesSolver
from skboost._llboost.heads.base import Head
from skboost._llboost.heads.kernel.head import KernelHead
from skboost._llboost.heads.linear.head import LinearHead
from skboost._llboost.heads.trees.head import TreesHead
from skboost._llboost.heads.trees.kinds import is_made_of_trees

SOLVERS: dict[str, type[Solver]] = {"convex": ConvexSolver, "random": RandomSolver}


@dataclass(frozen=True)
class Method:
    """The kinds of head and solver that patch a model."""

    head: type[Head]
    solver: type[Solver]

    @classmethod
    def of(cls, model: Any, parameters: dict[str, Any]) -> Self:
        """Choose them for a model, fitted or not, from the estimator's parameters."""
        trees, kernel = parameters["trees"], parameters["kernel"]
        if trees == "auto":
            trees = kernel is None and is_made_of_trees(model)
        if trees:
            return cls(TreesHead, TreesSolver)
        head = LinearHead if kernel is None else KernelHead
        return cls(head, SOLVERS[parameters["solver"]])

    def solver_for(self, head: Head) -> type[Solver]:
        """Return the solver, or a form of it that costs less for this head."""
        few = self.solver is ConvexSolver and FewClassesSolver.suits(head)
        return FewClassesSolver if few else self.solver

    def check_serves(self, parameters: dict[str, Any], **arguments: bool) -> None:
        """Raise for a parameter, or an argument of ``fit``, that either one refuses."""
        asked = arguments | {
            "FeatureSubspace": isinstance(parameters["protect"], FeatureSubspace),
            "new_classes='add'": parameters.get("new_classes") == "add",
            "solver='random'": parameters["solver"] == "random",
            "device='cuda'": parameters["device"].startswith("cuda"),
        }
        for name, value in parameters.items():
            unset = value is None or (isinstance(value, str) and value == "auto")
            asked[name] = not unset
        for option, message in (self.solver.refuses | self.head.refuses).items():
            if asked.get(option):
                raise ValueError(message)

    def settings(
        self, parameters: dict[str, Any], seed: int, data_gpu: int | None
    ) -> Settings:
        """Return what the parameters mean for these two."""
        settings = Settings.of(parameters, seed, data_gpu, self.solver.reads_in_passes)
        if settings.preserve == "auto" and self.head.always_has_room:
            preserve = "outputs" if settings.max_drift is None else "labels"
            return replace(settings, preserve=preserve)
        return settings
