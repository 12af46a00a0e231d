"""Build a table with missing values and categorical columns, and compute its scores with scikit-learn."""

import numpy as np
import pyarrow as pa

from tests.helpers import make_blobs, make_table

MIXED_SETTINGS = {"input__categorical": ["city", "plan"], "input__missing": "mean"}


def make_business_table(n_rows=600, seed=0, n_cities=6, first_id=0, missing_fraction=0.15):
    x, y = make_blobs(n_rows, seed=seed)
    rng = np.random.default_rng(seed)
    x[:, :3] = np.where(rng.random((n_rows, 3)) < missing_fraction * (1 + (y == 0))[:, None], np.nan, x[:, :3])
    city_indices = (n_cities * rng.random(n_rows) ** 2).astype(int) + y * (rng.random(n_rows) < 0.3)
    city = pa.array([f"c{city_index % n_cities}" for city_index in city_indices], mask=rng.random(n_rows) < 0.1)
    return make_table(x, y, city=city, plan=rng.integers(8, 11, n_rows) + (y == 1), id=first_id + np.arange(n_rows))


def encode_reference_matrix(
    training_rows,
    rows=None,
    categorical_columns=("city", "plan"),
    max_categories=None,
    numeric=("x0", "x1", "x2", "x3"),
):
    """Return the feature matrix of `rows`, from an imputer and a one-hot encoder fitted on `training_rows`."""
    from sklearn.impute import SimpleImputer
    from sklearn.preprocessing import OneHotEncoder

    def to_matrix(table, column_names, dtype):
        return np.array([table[name].to_pylist() for name in column_names], dtype).T

    rows = training_rows if rows is None else rows
    encoder = OneHotEncoder(sparse_output=False, max_categories=max_categories, handle_unknown="infrequent_if_exist")
    blocks = []
    for transformer, column_names, dtype in ((SimpleImputer(), numeric, float), (encoder, categorical_columns, object)):
        if column_names:
            transformer.fit(to_matrix(training_rows, column_names, dtype))
            blocks.append(transformer.transform(to_matrix(rows, column_names, dtype)))
    return np.hstack(blocks)


def compute_sklearn_scores(training_rows, rows=None, **options):
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    lda = LinearDiscriminantAnalysis().fit(
        encode_reference_matrix(training_rows, **options), training_rows["label"].to_numpy()
    )
    return lda.transform(encode_reference_matrix(training_rows, rows, **options))
