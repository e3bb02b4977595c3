"""The products of inequalities with each other, which make a projection's dual.

An inequality is the outer product of a contrast of outputs and a row of features.
"""

import numpy as np
from scipy import sparse

from skboost._llboost.arrays.backend import Array, HostArray
from skboost._llboost.arrays.features import Features


def dense_kernel(features: Features, diagonal: Array, contrasts: HostArray) -> Array:
    """Return them all, in the metric ``diagonal``."""
    backend = features.backend
    if features.is_sparse:
        scaled = sparse.csr_array(features.matrix * np.sqrt(backend.to_host(diagonal)))
        products = backend.asarray((scaled @ scaled.T).toarray())
    else:
        scaled = features.matrix * backend.xp.sqrt(diagonal)
        products = scaled @ scaled.T
    signs = backend.asarray(contrasts)
    return products * (signs @ signs.T)


def sparse_kernel(
    features: Features, diagonal: Array, contrasts: HostArray
) -> sparse.csr_array:
    """Return those that share an output, which with many outputs are few."""
    backend, xp = features.backend, features.backend.xp
    by_output, roots = sparse.csc_array(contrasts), xp.sqrt(diagonal)
    # Flattening lays each row out in one piece, which makes taking rows fast.
    matrix = xp.reshape(xp.reshape(features.matrix, (-1,)), features.matrix.shape)
    members = backend.asarray(by_output.indices, "int64")
    products, signs, places = [], [], []
    for start, stop in zip(by_output.indptr, by_output.indptr[1:], strict=False):
        if stop > start:
            scaled = xp.take(matrix, members[start:stop], axis=0) * roots
            products.append(xp.reshape(scaled @ scaled.T, (-1,)))
            rows, sign = by_output.indices[start:stop], by_output.data[start:stop]
            signs.append(np.outer(sign, sign).ravel())
            places.append([np.repeat(rows, len(rows)), np.tile(rows, len(rows))])
    values = backend.to_host(xp.concat(products)) * np.concatenate(signs)
    shape = len(contrasts), len(contrasts)
    return sparse.csr_array((values, tuple(np.hstack(places))), shape)
