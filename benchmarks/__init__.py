"""Benchmarks. Run each from the root, as ``python -m benchmarks.FOLDER.NAME``."""
