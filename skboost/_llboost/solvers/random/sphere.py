"""Uniform points on a sphere, revealed a few coordinates at a time.

Given some coordinates of such a point, the others are uniform on a smaller sphere.
So a search can draw only what it needs to reject a candidate, and draw the rest of
those that survive, without changing their law.
"""

from dataclasses import dataclass

from skboost._llboost.arrays.backend import Array, Backend


@dataclass(frozen=True)
class Candidate:
    """A score, coordinates in the search space, and the length of all the others."""

    score: float
    coordinates: Array
    remainder: float


def reveal(
    radii: Array, n_revealed: int, n_dimensions: int, backend: Backend
) -> tuple[Array, Array]:
    """Draw ``n_revealed`` coordinates of a point per radius, and the length left."""
    normal = backend.normal(radii.shape[0], n_revealed)
    squares = backend.xp.vecdot(normal, normal)
    scale, remainders = scale_to_sphere(
        radii, squares, n_dimensions - n_revealed, backend
    )
    normal *= scale[:, None]
    return normal, remainders


def scale_to_sphere(
    radii: Array, squares: Array, n_hidden: int, backend: Backend
) -> tuple[Array, Array]:
    """Return the factor that puts normal vectors on spheres, and the hidden length.

    Each vector has the squared length ``squares``, and ``n_hidden`` more coordinates
    that matter only through their own squared length: one chi-square draw.
    """
    xp, hidden = backend.xp, backend.chi_square(n_hidden, radii.shape[0])
    scale = radii / xp.sqrt(xp.abs(squares) + hidden + 1e-30)
    return scale, scale * xp.sqrt(hidden)
