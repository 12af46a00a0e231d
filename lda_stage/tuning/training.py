"""The training statistics of a fold for the spline and rbf bases, from sampled rows on the driver.

A basis is estimated from labels, so each fold requires a separate basis, and statistics in different bases cannot be
merged.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lda_stage.config import Config
from lda_stage.features.basis_estimation import BasisSample, estimate_basis, remove_kernels
from lda_stage.features.basis_selection import select_input_features
from lda_stage.features.frequency_sketch import FrequencySketch
from lda_stage.features.read_spec import ReadSpec
from lda_stage.fisher.accumulator import Accumulator
from lda_stage.fisher.row_statistics import SolverStatistics
from lda_stage.fisher.statistics import Statistics, select_columns
from lda_stage.fitting import require_feature_limit
from lda_stage.steps.expansion import EXPANDED_BLOCK_ROW_COUNT
from lda_stage.tuning.grid import BasisName


@dataclass(frozen=True)
class TrainingSet:
    statistics: SolverStatistics
    read_spec: ReadSpec  # with the categories, fill values and basis of the training rows


def summarize_expanded_rows(
    rows: BasisSample, labels: Sequence[Any], read_spec: ReadSpec, config: Config, bases: Sequence[BasisName]
) -> dict[BasisName, TrainingSet]:
    """Return the training set of `rows` for each of `bases`, from one expansion in the largest basis.

    `rows` have the columns of `read_spec`, and their class indices refer to the stored `labels`.
    """
    settings = config.fit
    schema = read_spec.feature_schema
    if settings.select:
        rows, schema = select_input_features(rows, schema, settings.knots, settings.select)
    basis = estimate_basis(rows, schema, "rbf" if "rbf" in bases else "spline", settings.knots, settings.centers)
    categorical_columns = []
    for column, encoded_column in zip(schema.categorical, rows.categories, strict=True):
        key_weights = np.bincount(encoded_column.indices, rows.weights, len(encoded_column.category_keys))
        sketch, _ = FrequencySketch().add_counts(encoded_column.category_keys, key_weights)
        categorical_columns.append(sketch.select_categories(column, config.input.max_categories, was_pruned=False))
    read_spec = replace(read_spec, features=schema.features, categorical=tuple(categorical_columns), basis=basis)
    require_feature_limit(read_spec.n_features + read_spec.n_terms)
    statistics = _accumulate_rows(rows, labels, read_spec, by_class=settings.pooling == "equal")

    nested_specs = {
        "linear": replace(read_spec, basis=None, fill_values=_extend_fill_values(statistics, read_spec)),
        "spline": replace(read_spec, basis=remove_kernels(basis)),
        "rbf": read_spec,
    }
    training_sets = {}
    for name in bases:
        nested_spec = nested_specs[name]
        column_indices = np.arange(read_spec.encoder.n_input_features + nested_spec.n_terms)
        training_sets[name] = TrainingSet(select_columns(statistics, column_indices), nested_spec)
    return training_sets


def _extend_fill_values(statistics: Statistics, read_spec: ReadSpec) -> np.ndarray:
    """Return the (n_input_features,) means of `statistics`, to which a model without the basis imputes."""
    return np.average(statistics.means[:, : read_spec.encoder.n_input_features], axis=0, weights=statistics.counts)


def _accumulate_rows(rows: BasisSample, labels: Sequence[Any], read_spec: ReadSpec, by_class: bool) -> Statistics:
    encoder = read_spec.encoder
    accumulator = Accumulator(encoder.n_input_features + read_spec.n_terms, by_class)
    row_count = len(rows.weights)
    for start in range(0, row_count, EXPANDED_BLOCK_ROW_COUNT):
        block = rows.take_rows(np.arange(start, min(start + EXPANDED_BLOCK_ROW_COUNT, row_count)))
        x = encoder.encode_rows(block.values, block.categories)
        accumulator.add(x, block.class_indices, block.weights, np.ones(len(x), bool))
    return accumulator.finalize(list(labels))
