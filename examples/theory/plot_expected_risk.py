r"""
The risk of an interpolating solution
=====================================

With fewer rows than features, many weights fit noiseless data exactly, and the start of
gradient descent decides which one it finds. Theorem 2 of the LLBoost paper gives that
solution's mean squared error on a new Gaussian row. For :math:`n` rows, :math:`d`
features, true weights :math:`w^*` and a start :math:`w_0`, it is

.. math:: \|w_0 - w^*\|^2 \, (1 - n / d).
"""

# %%
# We fix the true weights and three starts, draw 30 training sets of each size, and
# measure each solution on test rows.

import matplotlib.pyplot as plt
import numpy as np

from skboost.theory import expected_risk, interpolating_solution

N_FEATURES, N_REPEATS = 60, 30
rng = np.random.default_rng(0)
coef, direction = rng.normal(size=(2, N_FEATURES))
coef /= np.linalg.norm(coef)
starts = {
    "a random unit vector": direction / np.linalg.norm(direction),
    "zero": None,
    "halfway to the true weights": coef / 2,
}


def simulate(n_samples, init):
    X, X_test = np.split(rng.normal(size=(n_samples + 200, N_FEATURES)), [n_samples])
    fitted = interpolating_solution(X, X @ coef, init)
    return np.mean((X_test @ (fitted - coef)) ** 2)


sizes, every_size = np.arange(6, 73, 6), np.arange(73)
fig, ax = plt.subplots(layout="constrained")
for name, init in starts.items():
    errors = np.array([[simulate(n, init) for n in sizes] for _ in range(N_REPEATS)])
    (line,) = ax.plot(
        every_size / N_FEATURES, expected_risk(coef, every_size, init), label=name
    )
    ax.errorbar(
        sizes / N_FEATURES, errors.mean(0), errors.std(0), fmt="o", c=line.get_color()
    )
ax.set(
    title="Theorem 2 (lines) and simulation (mean ± standard deviation)",
    xlabel="training rows / features, n / d",
    ylabel="test MSE",
)
ax.legend(title="gradient descent starts at")
plt.show()

# %%
# Each row removes the same share of the starting error, and at :math:`n = d` none is
# left. A start helps only if it is nearer to the true weights than zero is. A random
# one of the same length is nearly orthogonal to them, and so about doubles the risk.
# That is why LLBoost draws from a small sphere, and keeps only the best draw.
