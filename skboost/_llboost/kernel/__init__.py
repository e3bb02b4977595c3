"""Patching any model with a correction from a kernel's feature space."""
