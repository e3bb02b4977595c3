"""The solver that adds trees: rounds of boosting, and a box for each fixed row."""
