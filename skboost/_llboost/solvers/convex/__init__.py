"""The convex solver."""
