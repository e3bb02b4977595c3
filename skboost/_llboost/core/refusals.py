"""The one table of what cannot be asked for together.

Each row has the things that a fit may be asked for, and a message that names the way
out. Most are known from the parameters, and ``validation`` checks them before any row
is read. A head or a solver checks those that only the fitted model shows.
"""

_RANDOM = 'The random solver does not support {}. Use solver="convex".'
_NEEDS_ROWS = (
    "{} the protected rows, and a FeatureSubspace does not hold them. Set protect to "
    "the rows."
)
_NOT_TRAINED = (
    "rank, solver and gamma=0 have no meaning: they describe a step of a plain last "
    "layer alone. Leave them out."
)
_NOT_A_LAYER = (
    "A kernel's correction does not fit in a layer, nor do added trees. Use unfreeze, "
    "or fit the booster itself on the rows of extract_features."
)
_NOT_RANDOM = (
    "must_fix",
    "max_drift",
    "margin",
    "new_classes='add'",
    "max_change_rate",
    "teacher",
    "keeping the rows of earlier rounds right",
    "a threshold, or several labels a row",
)

REFUSED: dict[tuple[str, ...], str] = {
    (
        "trees",
        "kernel",
    ): "trees=True and kernel are two ways to patch a model. Give one.",
    ("trees", "random"): "The random solver draws weights, and cannot add trees. "
    "Leave solver out, or give kernel='laplacian'.",
    ("trees", "cuda"): "Trees are added on the CPU. Leave device out.",
    ("trees", "rank"): "Added trees hold no directions, so they take no rank. To let "
    "the protected outputs move, give max_drift, or preserve='labels'.",
    ("trees", "new_classes='add'"): "Added trees cannot give a model a new class. "
    "Train it again with that class, or leave those rows out.",
    ("kernel", "new_classes='add'"): "A kernel cannot add a class. Add it to a linear "
    "head first, with kernel=None, and then correct that model.",
    **{("random", option): _RANDOM.format(option) for option in _NOT_RANDOM},
    ("summary", "trees"): _NEEDS_ROWS.format("Added trees need"),
    ("summary", "kernel"): _NEEDS_ROWS.format("A kernel needs"),
    ("summary", "max_drift"): _NEEDS_ROWS.format("max_drift needs"),
    ("summary", "labels"): _NEEDS_ROWS.format("preserve='labels' needs"),
    ("summary", "link"): _NEEDS_ROWS.format("A head with a log or logit link needs"),
    ("summary", "transformers"): "A FeatureSubspace cannot pass through a Pipeline's "
    "transformers or a network's hidden layers. Either set protect to the rows, or "
    "boost the last step alone, and summarise the features that it takes.",
    ("protect", "X_val"): "Give X_val or protect, not both. With protect, pass the new "
    "rows as X; with X_val, pass the protected rows as X.",
    ("max_change_rate", "no holdout"): "max_change_rate needs holdout: unlabelled rows "
    "like those that the model serves, which neither trained it nor are protected.",
    ("length_scale", "no kernel"): "length_scale belongs to a kernel. Give one, or "
    "leave it out.",
    ("rules", "no trees"): "Rules are kept as added trees. Leave kernel and trees out.",
    ("ignore_columns", "no trees", "no kernel"): "A patch of the model's own weights "
    "cannot ignore columns. Give trees=True or kernel='laplacian'.",
    (
        "teacher",
        "new_classes='add'",
    ): "A teacher must have the model's own classes. Add "
    "the class first, and then teach that model.",
    ("max_trees", "no trees"): "max_trees belongs to added trees. Give trees=True, or "
    "leave it out.",
    ("n_candidates", "no random"): "n_candidates belongs to the random solver. Give "
    "solver='random', or leave it out.",
    ("validation_fraction", "no split"): "validation_fraction sets rows of X aside, "
    "which protect and X_val make needless. Leave it out.",
    # The rest is for boost_model. Those of training follow a ``cause``.
    **{("boost_model", way): _NOT_A_LAYER for way in ("kernel", "trees")},
    ("boost_model", "rules"): "boost_model takes no rules, for they are added trees, "
    "which do not fit in a layer. Leave them out.",
    ("boost_model", "ignore_columns"): "boost_model takes no ignore_columns, for a "
    "layer reads all of its inputs. Leave it out.",
    ("boost_model", "teacher"): "boost_model takes no teacher. Give its predictions as "
    "the labels of val_data, or fit the booster on the rows of extract_features.",
    ("boost_model", "holdout"): "Give the samples to count changes on, which "
    "max_change_rate needs, to boost_model(holdout=...) and not to the booster.",
    ("validation_fraction", "no training"): "In boost_model, validation_fraction holds "
    "new samples out of training, and there is none. Give unfreeze, or leave it out.",
    ("validation_fraction", "only fixes"): "validation_fraction holds new samples out "
    "of training, but never those of must_fix, and there are no others. Leave it out.",
    ("training", "outputs"): "protected outputs cannot stay as they are. A classifier "
    'can keep labels with preserve="labels". Or give a limit above 0, as in '
    "booster=LLBoostRegressor(max_drift=0.1).",
    **{("training", option): _NOT_TRAINED for option in ("rank", "random", "gamma=0")},
    ("training", "new_classes='add'"): "no class can be added. Add them first, with a "
    "patch of a plain last layer.",
}


def refuse(*asked: str, cause: str = "") -> None:
    """Raise for the first of these that do not go together, after any ``cause``."""
    for options, message in REFUSED.items():
        if set(options) <= set(asked):
            raise ValueError(f"{cause} {message}".lstrip())
