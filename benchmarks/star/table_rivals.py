"""Other models for tables, at their defaults, with what each needs to take a table.

CatBoost and RealMLP (``pytabkit``) come with the ``bench`` extra.
"""

import numpy as np
from sklearn import ensemble, linear_model
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

NUMBERS = make_column_selector(dtype_include="number")


def numeric(model):
    """Give ``model`` imputed and standardised numbers, and one-hot categories."""
    imputer = SimpleImputer(strategy="median", add_indicator=True)
    columns = make_column_transformer(
        (make_pipeline(imputer, StandardScaler()), NUMBERS),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    return make_pipeline(columns, model)


def complete(model):
    """Give ``model`` imputed numbers, and the categories as they are."""
    columns = make_column_transformer(
        (SimpleImputer(strategy="median", add_indicator=True), NUMBERS),
        remainder=FunctionTransformer(name_missing_categories),
        verbose_feature_names_out=False,
    )
    return make_pipeline(columns.set_output(transform="pandas"), model)


def name_missing_categories(X):
    return X.astype(object).fillna("missing").astype(str).astype("category")


def trees(X, classes, seed):
    if classes:
        return ensemble.HistGradientBoostingClassifier(random_state=seed)
    return ensemble.HistGradientBoostingRegressor(random_state=seed)


def linear(X, classes, seed):
    if classes:
        return numeric(
            linear_model.LogisticRegressionCV(scoring="neg_log_loss", max_iter=300)
        )
    return numeric(linear_model.RidgeCV(np.logspace(-3, 4, 15)))


def catboost(X, classes, seed):
    from catboost import CatBoostClassifier, CatBoostRegressor

    kind = CatBoostClassifier if classes else CatBoostRegressor
    return complete(
        kind(
            cat_features=list(X.select_dtypes("category")),
            random_seed=seed,
            thread_count=1,
            allow_writing_files=False,
            verbose=0,
        )
    )


def realmlp(X, classes, seed):
    """RealMLP with its tuned defaults, which stops at its best epoch on a fifth of X.

    Its authors advise cross-entropy without label smoothing where log loss counts.
    """
    from pytabkit import RealMLP_TD_Classifier, RealMLP_TD_Regressor

    settings = {"device": "cpu", "n_threads": 1, "random_state": seed, "verbosity": 0}
    if classes:
        settings |= {"val_metric_name": "cross_entropy", "use_ls": False}
    kind = RealMLP_TD_Classifier if classes else RealMLP_TD_Regressor
    return complete(kind(**settings))
