"""Star's benchmarks. Run each from the root, as ``python -m benchmarks.star.NAME``."""
