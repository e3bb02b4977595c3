"""The inside of :mod:`skboost.nn`. Each module imports only those before it here.

- ``loaders`` turns the user's data into batches, in a fixed order.
- ``batches`` turns a batch into a call of the model, and its labels.
- ``reading`` runs a model on them, and collects its features and scores.
- ``request`` sets up one call of ``boost_model``.
- ``promises`` checks the patched copy against the original, and repairs it.
- ``training`` fine-tunes the copy, where a linear solver is not enough.
- ``patching`` has the two ways to patch, from start to end.

A *sample* is one item of a data set. A *row* is one input of the last layer: a sample,
or one of its tokens.
"""
