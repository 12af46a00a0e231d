"""Checks and conversions of the arguments X, y and sample_weight."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.utils.validation import check_array

from lda_stage.errors import DataError
from lda_stage.features.lazy import is_dask

# Options of `check_array`. Floats keep their dtype, because its rounding error determines the rank.
ARRAY_OPTIONS = {"dtype": [np.float64, np.float32, np.float16], "accept_sparse": "csr"}


def check_array_like(X: Any) -> None:
    """Reject objects that scikit-learn would try to convert to a scalar."""
    is_array_like = hasattr(type(X), "__len__") or hasattr(type(X), "__array__")
    if not is_array_like or (isinstance(X, str | bytes | Mapping) and not hasattr(X, "tocsr")):
        raise DataError(
            f"X is a {type(X).__name__}. Pass an array, a sparse matrix, a table in memory, or a Dask DataFrame or "
            "array. To fit Parquet files, use lda_stage.run."
        )


@np.errstate(over="ignore", invalid="ignore")
def are_valid_arrays(X: Any, y: Any) -> bool:
    """Return True if `check_X_y` would return `X` and `y` unchanged. False is inconclusive.

    On a small array, that function spends a sixth of the time of a fit on detecting the container types.
    """
    if type(X) is not np.ndarray or type(y) is not np.ndarray:  # a subclass may require conversion
        return False
    has_valid_shapes = X.ndim == 2 and X.size > 0 and y.shape == (len(X),)
    has_valid_types = X.dtype in (np.float64, np.float32) and y.dtype.kind in "biuU"
    return has_valid_shapes and has_valid_types and bool(np.isfinite(X.sum()))


def convert_labels(y: Any) -> Any:
    """Return `y` in a form that preserves nullable integers exactly, which scikit-learn would convert to float64."""
    if hasattr(y, "iloc") and y.ndim == 2 and len(y.columns) == 1:
        y = y.iloc[:, 0]
    is_nullable = hasattr(getattr(y, "dtype", None), "numpy_dtype")
    if is_nullable and not is_dask(y) and not y.isna().any():
        return y.to_numpy()
    return y


def check_labels(labels: list[Any]) -> None:
    """Reject missing labels, and labels that cannot be sorted.

    The stage would score rows with missing labels without fitting them.
    """
    for label in labels:
        if label is None or repr(label) == "<NA>" or (isinstance(label, str) and not label.strip()):
            raise DataError(f"y contains the missing value {label!r}. Remove the rows that have no label.") from None
    if len({isinstance(label, str) for label in labels}) > 1:
        type_names = ", ".join(sorted({type(label).__name__ for label in labels}))
        raise DataError(f"y mixes labels of the types {type_names}. Convert all labels to one type.") from None


def convert_weights(sample_weight: Any, row_count: int) -> np.ndarray:
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (row_count,):
        raise DataError(f"sample_weight has the shape {weights.shape}; expected ({row_count},), one weight per row.")
    if (weights < 0).any():
        raise DataError(f"sample_weight contains {weights.min():g}; expected non-negative weights.")
    return weights


def get_label_name(y: Any) -> str:
    name = getattr(y, "name", None)
    is_dask_array = hasattr(type(y), "chunks")  # whose name is its token
    return str(name) if isinstance(name, str) and name and not is_dask_array else "label"


def get_pandas_column_names(X: Any) -> list[str] | None:
    """Return the column names of a DataFrame as strings, or None. scikit-learn ignores names that are not strings."""
    if not hasattr(X, "iloc") or X.ndim != 2:
        return None
    return list(map(str, X.columns.tolist()))
