"""LLBoost: patch a fitted model, and keep promises to the protected rows.

The modules here are the estimators, and what they do before a fit. Each way of patching
has a folder: ``linear``, ``kernel`` and ``trees``. They read the user's model through
``models``, and all run in the loop of ``core``. docs/contributing.md has the map.
"""
