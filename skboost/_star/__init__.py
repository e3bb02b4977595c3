"""Star ensembles: frozen members, then one more net trained with their weights.

Only ``fit`` and the user's own nets import the modules that need torch. So torch stays
optional, and a fitted default ensemble predicts without it.
"""
