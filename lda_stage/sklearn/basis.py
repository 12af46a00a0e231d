"""Estimation of the basis of FisherLDA from a class-stratified sample of its training rows."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lda_stage.config.schema import FitConfig
from lda_stage.errors import DataError, format_names
from lda_stage.features import basis_estimation
from lda_stage.features.basis import Basis
from lda_stage.features.dataframes import get_dense_rows
from lda_stage.features.lazy import is_dask
from lda_stage.features.numeric import NumericFeature
from lda_stage.features.schema import FeatureSchema
from lda_stage.fitting import require_feature_limit
from lda_stage.sklearn.summary import reduce_labelled_partitions, validate_rows
from lda_stage.sklearn.validation import check_array_like, check_labels


@dataclass(frozen=True)
class _RowSample:
    """The rows of lowest priority in each class."""

    values: np.ndarray  # (n_rows, n_features)
    labels: np.ndarray  # (n_rows,)
    weights: np.ndarray  # (n_rows,) positive
    priorities: np.ndarray  # (n_rows,)
    row_counts: dict[Any, int]  # of all rows with a positive weight, by label


def estimate_training_basis(
    X: Any, y: Any, sample_weight: Any, settings: FitConfig, required_classes: np.ndarray | None = None
) -> Basis | None:
    """Return the basis of `settings`, or None for a linear fit. A Dask collection is computed once."""
    if settings.basis == "linear":
        return None
    if not is_dask(X):
        check_array_like(X)
    if is_dask(X) or is_dask(y) or is_dask(sample_weight):
        sample = reduce_labelled_partitions(partial(_sample_rows, settings), _merge_samples, X, y, sample_weight)
    else:
        sample = _sample_rows(settings, X, y, sample_weight, allow_empty=False)
    row_counts = sample.row_counts if sample else {}
    _require_classes(list(row_counts), [] if required_classes is None else required_classes.tolist())
    assert sample
    labels, class_indices = np.unique(sample.labels, return_inverse=True)
    basis_sample = basis_estimation.weight_by_class(
        basis_estimation.BasisSample(sample.values, (), class_indices, sample.weights),
        np.array([row_counts[label] for label in labels.tolist()]),
    )
    schema = _build_schema(sample.values.shape[1])
    return basis_estimation.estimate_basis(basis_sample, schema, settings.basis, settings.knots, settings.centers)


def _require_classes(labels: list[Any], required_labels: list[Any]) -> None:
    if absent_labels := [label for label in required_labels if label not in labels]:
        problem = f"contain no row of {format_names(absent_labels)}"
    elif len(labels) < 2:
        problem = "contain 1 class" if labels else "are empty, or all have the weight zero"
    else:
        return
    raise DataError(
        f"The basis is estimated from the rows of fit, or of the first call of partial_fit, which {problem}. "
        "Pass rows of every class."
    )


def _build_schema(feature_count: int) -> FeatureSchema:
    return FeatureSchema(tuple(NumericFeature(f"x{index}") for index in range(feature_count)))


def _sample_rows(
    settings: FitConfig, X: Any, y: Any, sample_weight: Any, allow_empty: bool = True
) -> _RowSample | None:
    if allow_empty and not len(y):
        return None
    X, labels, class_indices, weights = validate_rows(X, y, sample_weight)
    row_count, feature_count = X.shape
    schema = _build_schema(feature_count)
    term_count = basis_estimation.count_max_terms(schema, settings.basis, settings.knots, settings.centers, row_count)
    require_feature_limit(feature_count + term_count)
    weights = np.ones(row_count) if weights is None else weights
    included_indices = np.flatnonzero(weights > 0)
    if not len(included_indices):
        return None
    priorities = np.random.default_rng(0).random(row_count)
    max_rows = basis_estimation.get_sample_row_limit(schema)
    rows = included_indices[
        basis_estimation.select_sample_rows(class_indices[included_indices], priorities[included_indices], max_rows)
    ]
    class_counts = np.bincount(class_indices[included_indices], minlength=len(labels)).tolist()
    return _RowSample(
        values=get_dense_rows(X[rows], 0, len(rows)),
        labels=labels[class_indices[rows]],
        weights=weights[rows],
        priorities=priorities[rows],
        row_counts={label: count for label, count in zip(labels.tolist(), class_counts, strict=True) if count},
    )


def _merge_samples(left: _RowSample | None, right: _RowSample | None) -> _RowSample | None:
    if not (left and right):
        return left or right
    all_labels = [*left.row_counts, *right.row_counts]
    check_labels(all_labels)
    labels = np.concatenate([left.labels, right.labels])
    priorities = np.concatenate([left.priorities, right.priorities])
    max_rows = basis_estimation.get_sample_row_limit(_build_schema(left.values.shape[1]))
    rows = basis_estimation.select_sample_rows(np.unique(labels, return_inverse=True)[1], priorities, max_rows)
    return _RowSample(
        values=np.concatenate([left.values, right.values])[rows],
        labels=labels[rows],
        weights=np.concatenate([left.weights, right.weights])[rows],
        priorities=priorities[rows],
        row_counts={label: left.row_counts.get(label, 0) + right.row_counts.get(label, 0) for label in all_labels},
    )
