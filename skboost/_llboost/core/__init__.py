"""What all ways of patching share: the loop, the promises, and the losses.

Nothing here knows a library's model, or which kind of head it has. Scores have the
shape (n_outputs, n_rows) throughout.
"""
