"""
The best random draw against the optimum
========================================

A random draw helps with a constant probability, but by how much? We patch a model with
the LLBoost paper's search over :math:`T = 1000` draws, and with the convex solver, as
the number of features :math:`d` grows.
"""

# %%
# What to expect
# --------------
# The model interpolates :math:`d/4` noiseless Gaussian rows, so its error lies in a
# null space of :math:`m = 3d/4` dimensions. There are :math:`v = d/4` validation rows.
# A gain is the share of the model's risk that a patch removes.
#
# - The convex optimum fits the validation rows too. By Theorem 2 it gains
#   :math:`v/m = 1/3`, whatever :math:`d` is.
# - A draw whose cosine with the missing weights is :math:`c` gains at most :math:`c^2`.
#   For the best of :math:`T` draws, that shrinks like :math:`2 \log(T) / m`.
# - The search sees the missing weights only through the validation rows, at a squared
#   cosine of about :math:`v / (v + m) = 1/4`. So for large :math:`d` it gains about
#   :math:`c^2 / 4`, with a step of :math:`c/2` times the model's error.

import warnings

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import sem

from skboost import LLBoostRegressor, make_head
from skboost.datasets import make_gaussian_regression
from skboost.exceptions import HeadKeptWarning
from skboost.theory import (
    expected_risk,
    improvement_probability,
    interpolating_solution,
)

# With few rows, "auto" often keeps the model. That counts here as a gain of 0.
warnings.simplefilter("ignore", HeadKeptWarning)

N_DRAWS, N_REPEATS = 1000, 16


def best_cosine(m):
    """Return the mean of the largest cosine among the draws, in m dimensions."""
    cosines = np.linspace(1e-9, 1, 2000)
    # With no margin, a start at the radius 2c succeeds if its cosine is at least c.
    exceeds = improvement_probability(m, gamma=2 * cosines)
    return np.trapezoid(1 - (1 - exceeds) ** N_DRAWS, cosines)


# %%
# The simulation
# --------------
# On standard normal features the risk is the squared distance to the true weights, so
# it needs no test rows. Each solver runs with its own choice of gamma, and with an
# ideal one. For the search that is the step above, which no user could know. For the
# convex solver it is a radius too large to bind.

SETTINGS = {
    ("convex", "ideal"): "oC0",
    ("convex", "auto"): "xC0",
    ("random", "ideal"): "oC1",
    ("random", "auto"): "xC1",
}


def simulate(d, cosine, seed):
    data = make_gaussian_regression(
        n_train=d // 4, n_val=d // 4, n_test=0, n_features=d, random_state=seed
    )
    coef = interpolating_solution(data.X_train, data.y_train)
    step = cosine / 2 * np.sqrt(expected_risk(data.coef, d // 4))
    # The projection shortens each draw, so the sphere is larger than the step.
    ideal = {"convex": 10.0, "random": step / np.sqrt(3 / 4)}
    gains = []
    for solver, choice in SETTINGS:
        model = LLBoostRegressor(
            make_head(coef),
            solver=solver,
            gamma=ideal[solver] if choice == "ideal" else "auto",
            protect=data.X_train,
            random_state=seed,
            **{"n_candidates": N_DRAWS} if solver == "random" else {},
        ).fit(data.X_val, data.y_val)
        risk = np.sum((model.coef_ - data.coef) ** 2)
        gains.append(1 - risk / np.sum((coef - data.coef) ** 2))
    return gains


dimensions = np.array([32, 64, 128, 256, 512])
cosines = np.array([best_cosine(3 * d // 4) for d in dimensions])
gains = np.array(
    [
        [simulate(d, cosine, seed) for seed in range(N_REPEATS)]
        for d, cosine in zip(dimensions, cosines, strict=True)
    ]
)

fig, ax = plt.subplots(figsize=(8, 4.8), layout="constrained")
ax.axhline(0, color="black", linewidth=0.8)
ax.plot(dimensions, np.full(len(dimensions), 1 / 3), "C0", label="optimum, 1/3")
ax.plot(dimensions, cosines**2, "--", c="grey", label="best draw's ceiling, $c^2$")
ax.plot(dimensions, cosines**2 / 4, "C1", label="expected of the search, $c^2/4$")
print(f"{'features':19}", *(f"{d:6}" for d in dimensions))
for ((solver, choice), style), values in zip(SETTINGS.items(), gains.T, strict=True):
    name = f"{solver}, {choice} gamma"
    ax.errorbar(dimensions, values.mean(0), sem(values), fmt=style, label=name)
    print(f"{name:19}", *(f"{gain:+.3f}" for gain in values.mean(0)))
ax.set_xscale("log", base=2)
ax.set_xticks(dimensions, dimensions)
ax.set(
    title="Formulas (lines) and fits (mean ± standard error)",
    xlabel="features, d",
    ylabel="share of the model's risk removed",
)
fig.legend(loc="outside right center")
plt.show()

# %%
# With ideal gammas, both solvers follow their formulas. The optimum removes a third of
# the risk at every size, and the search under 1% at 512 features. More draws would
# hardly help, since their number enters through its logarithm.
#
# Left to choose, the search does harm at every size. It scores gamma on the rows that
# picked the draw, which overstate the draw's worth, and so it steps too far. The convex
# solver chooses out of fold and errs the other way: it gives up most of the gain with 8
# validation rows, and almost none with 64 or more.
