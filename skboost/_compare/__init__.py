"""The inside of ``compare_models``.

``compare`` runs two models and splits the rows, ``scores`` gives both a score and their
difference an interval, and ``report`` holds the result and prints it.
"""
