r"""
Star's excess risk against the sample size
==========================================

The SnapStar poster of Zinchenko and Lishudi bounds the expected excess risk of a Star
ensemble of :math:`d` members, fitted on :math:`n` rows, by

.. math:: C \left( \frac{d \log n}{n} + \Delta_1 + \Delta_2 \right).

Here :math:`C` depends on the class of nets, and :math:`\Delta_1` and :math:`\Delta_2`
are the optimisation errors of the two steps. We measure how fast the risk falls.
"""

# %%
# The targets are the outputs of a net with three hidden units, plus noise. The ensemble
# trains nets with six, which stall in poor minima less often than nets with three. So
# the class holds the truth, and the excess risk is the mean squared distance to it on
# fresh rows.

import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy.stats import linregress, sem
from skorch import NeuralNetRegressor

from skboost import StarEnsembleRegressor

N_INPUTS, N_HIDDEN, N_MEMBERS, N_REPEATS = 5, 6, 3, 5
rng = np.random.default_rng(0)
directions = np.linalg.qr(rng.normal(size=(N_INPUTS, 3))).Q
X_test = rng.normal(size=(5000, N_INPUTS))


def truth(X):
    return np.tanh(X @ directions).sum(axis=1)


def module():
    return torch.nn.Sequential(
        torch.nn.Linear(N_INPUTS, N_HIDDEN),
        torch.nn.Tanh(),
        torch.nn.Linear(N_HIDDEN, 1),
    )


def excess_risks(n, seed):
    """Return the excess risks of the ensemble, and of its last snapshot alone."""
    X = rng.normal(size=(n, N_INPUTS))
    y = truth(X) + 0.5 * rng.normal(size=n)
    # Every size gets the same number of steps.
    net = NeuralNetRegressor(
        module,
        optimizer=torch.optim.Adam,
        lr=0.1,
        max_epochs=20,
        batch_size=n // 4,
        train_split=None,
    )
    star = StarEnsembleRegressor(net, n_members=N_MEMBERS, random_state=seed).fit(X, y)
    return [
        np.mean((model.predict(X_test) - truth(X_test)) ** 2)
        for model in (star, star.estimators_[-2])
    ]


sizes = np.array([100, 400, 1600, 6400])
risks = np.array([[excess_risks(n, seed) for seed in range(N_REPEATS)] for n in sizes])

# %%
# The poster gives no value for :math:`C`, so we draw its rate through the first point.
# Slopes are fitted to all runs on logarithmic axes, and ± is a standard error.

fig, ax = plt.subplots(layout="constrained")
rate = N_MEMBERS * np.log(sizes) / sizes
slope = linregress(np.log(sizes), np.log(rate)).slope
ax.loglog(
    sizes,
    rate / rate[0] * risks[0, :, 0].mean(),
    color="grey",
    label=f"d log(n) / n, scaled: slope {slope:.2f}",
)
for name, values, style in zip(("Star", "last snapshot"), risks.T, "ox", strict=True):
    fit = linregress(np.log(np.tile(sizes, N_REPEATS)), np.log(values.ravel()))
    label = f"{name}: slope {fit.slope:.2f} ± {fit.stderr:.2f}"
    ax.errorbar(sizes, values.mean(0), sem(values), fmt=style, label=label)
    print(label)
ax.set(
    title="The poster's rate (line) and fits (mean ± standard error)",
    xlabel="training rows, n",
    ylabel="excess risk",
)
ax.legend()
plt.show()

# %%
# The fitted slope is about -1.2, and the rate's is -0.85 over these sizes. So the risk
# falls at least as fast as the bound does, and far faster than :math:`1/\sqrt{n}`.
#
# That agrees with the theorem, but is no evidence for Star over a single net: the last
# snapshot alone has the same slope and the same risk. When the class holds the truth,
# plain least squares already reaches about :math:`1/n`, and a slope steeper than -1
# cannot last. The star step is meant for classes that are not convex and miss the
# truth. Nor do we test the factor :math:`d`, or measure :math:`\Delta_1` and
# :math:`\Delta_2`, at which the risk must level off for a fixed number of steps.
