r"""
How often a random start helps
==============================

Draw the start of gradient descent from a sphere of radius :math:`\gamma`. It lowers
the expected risk by at least :math:`\epsilon (1 - n/d)` if its cosine with the true
weights :math:`w^*` is at least

.. math:: \kappa = \frac{\gamma + \epsilon / \gamma}{2 \|w^*\|}.

Proposition 3 of the LLBoost paper gives the chance of that, and Theorem 3 bounds it
from below.
"""

# %%
# We take the paper's special case, :math:`\|w^*\| = 1` and :math:`\gamma = 1/\sqrt{d}`,
# and count the successes among 10,000 starts, for two margins.

import matplotlib.pyplot as plt
import numpy as np

from skboost.theory import improvement_lower_bound, improvement_probability

rng = np.random.default_rng(0)


def simulate_gains(d):
    """Return how much nearer than zero each start is, in squared distance."""
    coef = np.ones(d) / np.sqrt(d)
    starts = rng.normal(size=(10_000, d))
    starts /= np.sqrt(d) * np.linalg.norm(starts, axis=1, keepdims=True)
    return 1 - np.sum((starts - coef) ** 2, axis=1)


gains = {d: simulate_gains(d) for d in (4, 10, 30, 100, 300, 1000)}
dimensions = np.unique(np.geomspace(4, 10**6, 100).round())

fig, axes = plt.subplots(1, 2, figsize=(9, 4.5), sharey=True, layout="constrained")
for ax, margin, title in zip(axes, (0, 1), ("0", "1/d"), strict=True):
    sphere = {"gamma": dimensions**-0.5, "epsilon": margin / dimensions}
    chance = improvement_probability(dimensions, **sphere)
    bound = improvement_lower_bound(dimensions, **sphere)
    shares = [np.mean(values >= margin / d) for d, values in gains.items()]
    ax.plot(dimensions, chance, label="probability")
    ax.plot(dimensions, bound, label="Theorem 3's bound")
    ax.plot(list(gains), shares, "o", color="C0", label="simulation")
    ax.axhline(0.31, color="grey", linestyle=":", label="the paper's 0.31")
    ax.set(title=rf"$\epsilon = {title}$", xlabel="features, d", xscale="log")
    print(f"epsilon = {title}, d = 10^6: {chance[-1]:.3f}, bound {bound[-1]:.3f}")
axes[0].set(ylabel="chance of success", ylim=(-0.01, 0.37))
axes[0].legend(loc="lower right")
plt.show()

# %%
# The paper's slip
# ----------------
# The paper states its special case for :math:`\epsilon = 1/d`, with
# :math:`\kappa = 1/(2\sqrt{d})`, a bound of 0.30 and a chance of about 0.31. Those
# three belong to :math:`\epsilon = 0`, on the left. With :math:`\epsilon = 1/d` the two
# terms of :math:`\kappa` are equal, so it is :math:`1/\sqrt{d}`.
#
# For large :math:`d` the cosine is nearly normal with variance :math:`1/d`. So the two
# chances tend to the normal tails beyond 1/2 and beyond 1, which are 0.309 and 0.159.
# The general bound holds in both panels, and the paper's point stands: the chance does
# not vanish as :math:`d` grows. The *size* of the gain does, as
# :doc:`plot_random_against_convex` shows.
