"""LLBoost on tables, networks and large inputs, beside the plain alternatives."""
