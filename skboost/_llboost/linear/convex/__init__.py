"""The convex solver: the best step under the promises, with a cross-validated ridge."""
