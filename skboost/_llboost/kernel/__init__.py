"""Patching any model with a correction from a kernel's feature space.

``features`` has the numerics, and ``head`` presents them to the solvers of ``linear``.
"""
