"""The displays behind :mod:`skboost.plotting`."""
