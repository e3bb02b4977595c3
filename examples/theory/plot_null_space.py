r"""
Only the null space matters
===========================

Gradient descent corrects the part of its starting error that the training rows can see,
and leaves the rest. Propositions 1 and 2 of the LLBoost paper follow. With :math:`P`
the projection onto the rows' null space, the solution :math:`w` from :math:`w_0` has

.. math:: \|w - w^*\| = \|P (w_0 - w^*)\| \le \|w_0 - w^*\|,

and a start at any distance from the true weights :math:`w^*` can end at any smaller
distance.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.linalg import null_space

from skboost.datasets import make_gaussian_regression
from skboost.theory import interpolating_solution

data = make_gaussian_regression(n_train=10, n_features=20, random_state=0)
basis = null_space(data.X_train)
rng = np.random.default_rng(0)


def final_error(init):
    fitted = interpolating_solution(data.X_train, data.y_train, init)
    return np.linalg.norm(fitted - data.coef)


# %%
# Proposition 1
# -------------
# For random starts, the final error equals the projected starting error, and lies below
# the whole one. The start at zero, which gives the solution of least norm, is no
# exception.

offsets = rng.normal(size=(60, 20)) * rng.uniform(0.02, 0.6, size=(60, 1))
errors = [final_error(data.coef + offset) for offset in offsets]

fig, ax = plt.subplots(layout="constrained")
ax.axline((0, 0), slope=1, color="grey", label="equality")
ax.plot(np.linalg.norm(offsets @ basis, axis=1), errors, "o", label="projected")
ax.plot(np.linalg.norm(offsets, axis=1), errors, "x", label="whole")
ax.plot(
    np.linalg.norm(data.coef @ basis),
    final_error(None),
    "k*",
    markersize=14,
    label="projected, from zero",
)
ax.set(title="Proposition 1", xlabel="starting error", ylabel="final error")
ax.legend()
plt.show()

# %%
# Proposition 2
# -------------
# Now turn a starting error of fixed length :math:`c` from the rows' span into their
# null space. At the angle :math:`\theta` the final error is :math:`c \sin\theta`, which
# takes every value from 0 to :math:`c`.

seen, unseen = data.X_train[0] / np.linalg.norm(data.X_train[0]), basis[:, 0]
angles, curve = np.radians(np.arange(0, 91, 10)), np.linspace(0, np.pi / 2)
offsets = np.outer(np.cos(angles), seen) + np.outer(np.sin(angles), unseen)

fig, ax = plt.subplots(layout="constrained")
for length in (4, 2, 1):
    errors = [final_error(data.coef + length * offset) for offset in offsets]
    (line,) = ax.plot(np.degrees(curve), length * np.sin(curve), label=f"c = {length}")
    ax.plot(np.degrees(angles), errors, "o", color=line.get_color())
ax.axhline(final_error(None), color="grey", linestyle="--", label="least norm")
ax.set(
    title="Proposition 2 (lines) and solutions (dots)",
    xlabel="angle of the starting error to the rows' span, degrees",
    ylabel="final error",
)
ax.legend()
plt.show()

# %%
# Starts far from the true weights can beat the solution of least norm. But we built
# them from the true weights: the proposition says that they exist, not how to find one.
