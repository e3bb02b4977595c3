"""Patching the weights of a model's last affine map, as in the LLBoost paper.

``head`` presents the model. ``solver`` finds the directions that the protected rows
rule out, and poses a problem in what is left. ``convex`` solves it, or else
``random_search`` with its ``screens``.
"""
