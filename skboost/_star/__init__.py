"""Star ensembles: members, then one more net that is trained with their weights.

Start at ``estimators``, which has the public classes, and at ``procedure``, which has
the steps of a fit.

Only ``procedure``, ``default_training``, ``own_training``, ``own_net`` and
``torch_modules`` need torch, and the other modules import those inside functions. So
torch stays optional, and a fitted default ensemble predicts without it.
"""
