"""Star ensembles: frozen members, then one more net trained with their weights.

Only ``fit`` imports the modules that need torch, so that torch stays optional.
"""
