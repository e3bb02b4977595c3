"""Data sets, rivals and report tables that several benchmarks share."""
