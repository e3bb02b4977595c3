"""The convex solver: the best step under the promises, with a cross-validated ridge.

``solver`` is its face to the loop, and ``search`` chooses the ridge. The minimisers are
``quadratic`` for squared error, and ``smooth`` with ``lbfgs`` for any other loss. Both
keep the constraints through ``projection``.
"""
