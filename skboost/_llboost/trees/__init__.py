"""Patching any model with added trees: rounds of boosting, and a box for each fix."""
