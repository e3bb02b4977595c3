"""Inequalities that name two outputs, against the same as rows of a matrix."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from strict import open_strict

from skboost._llboost.linear.convex.projection import Normals, NormalsByOutput
from skboost._utils.backend import cpu_backend
from skboost._utils.design_matrix import DesignMatrix


@pytest.mark.parametrize("kind", [Normals, NormalsByOutput])
@pytest.mark.parametrize("on_device", [False, True])
def test_products_are_those_of_the_matrix(kind, on_device):
    backend = open_strict(None, 0).enter_result if on_device else cpu_backend(0)
    rng, put = np.random.default_rng(0), backend.asarray
    up, down = np.array([[0, 5, -1, 2, 5, 0], [5, 0, 2, -1, 3, 5]])
    X, points = rng.normal(size=(6, 4)), rng.normal(size=(3, 7, 4))
    diagonal, weights = rng.uniform(1, 2, 4), rng.normal(size=6)
    outputs = np.eye(8, 7)  # whose last row, that of -1, is 0
    matrix = np.array(list(map(np.kron, outputs[up] - outputs[down], X)))

    normals = kind(DesignMatrix(put(X), backend), up, down, 7)

    kernel = sparse.csr_array(normals.kernel(put(diagonal))).toarray()
    assert_allclose(kernel, matrix * np.tile(diagonal, 7) @ matrix.T)
    values = backend.to_host(normals.values(put(points)))
    assert_allclose(values, points.reshape(3, -1) @ matrix.T)
    assert_allclose(backend.to_host(normals.combine(weights)).ravel(), weights @ matrix)
