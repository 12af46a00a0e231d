"""The features that `init` derives from dates and timestamps: candidate generation and forward selection."""

import re
from dataclasses import replace
from itertools import combinations, count

import numpy as np

from lda_stage.arrow import types
from lda_stage.config.schema import InputConfig
from lda_stage.errors import StageError
from lda_stage.features.basis_estimation import fit_additive_model
from lda_stage.features.categorical import NULL_KEY
from lda_stage.init.exclusions import TEMPORAL_REASON
from lda_stage.init.roles import ColumnRoles, DerivedColumn
from lda_stage.init.sample import FOLD_COUNT, TrialSample
from lda_stage.schema.dataset_schema import DatasetSchema
from lda_stage.steps.derived_columns import resolve_derivations

_MAX_SOURCE_COLUMNS = 6  # This many columns yield up to 33 candidates.
# A part is usable only if the sample has this many of its values. Otherwise later rows would have unknown categories.
_MIN_CATEGORY_COUNTS = {"hour": 2, "weekday": 5, "month": 12}
_MAX_BINS = 32
_ROWS_PER_BIN = 100
_PRIOR_ROWS = 10  # The mean residual of a bin is shrunk toward 0 as if by this many rows.
_MIN_STANDARD_ERRORS = 2  # by which a candidate must lower the out-of-fold squared error,
_MIN_RELATIVE_GAIN = 0.001  # and the fraction of that error


def list_candidates(schema: DatasetSchema, roles: ColumnRoles, input_config: InputConfig) -> list[DerivedColumn]:
    """Return the hour, weekday and month of each temporal column, and the difference in seconds of each pair."""
    source_names = [name for name, reason in roles.exclusion_reasons.items() if reason == TEMPORAL_REASON]
    operands = {name: _format_operand(schema, name) for name in source_names[:_MAX_SOURCE_COLUMNS]}
    used_names = {name.lower() for name in (*schema.names, *schema.fields, *schema.partition_keys)}
    candidates = []

    def add_candidate(name: str, sql: str, sources: tuple[str, ...], min_category_count: int = 0) -> None:
        name = re.sub(r"\W", "_", name)
        name = next(name + "_" * index for index in count() if (name + "_" * index).lower() not in used_names)
        try:
            resolve_derivations(schema, replace(input_config, derived={name: sql}))
        except StageError:  # such as the month of a time of day
            return
        used_names.add(name.lower())
        candidates.append(DerivedColumn(name, sql, sources, min_category_count))

    for (first_name, first_sql), (second_name, second_sql) in combinations(operands.items(), 2):
        add_candidate(
            f"{second_name}_minus_{first_name}", f"epoch({second_sql}) - epoch({first_sql})", (first_name, second_name)
        )
    for name, operand in operands.items():
        for part, min_category_count in _MIN_CATEGORY_COUNTS.items():
            add_candidate(f"{name}_{part}", f"{part}({operand})", (name,), min_category_count)
    return candidates


def _format_operand(schema: DatasetSchema, name: str) -> str:
    """Return the SQL for the values of the column `name`, always quoted because `name` could be a keyword."""
    path = schema.get_field_path(name) or (name,)
    reference = ".".join('"' + part.replace('"', '""') + '"' for part in path)
    is_string = any(map(types.is_string_or_binary, schema.get_types(name)))
    return f"TRY_CAST({reference} AS TIMESTAMP)" if is_string else reference


def select_candidates(sample: TrialSample, roles: ColumnRoles, candidates: list[DerivedColumn]) -> list[DerivedColumn]:
    """Return the `candidates` that explain the class beyond the features of `roles`.

    `sample` contains the columns of `candidates` and `roles`.
    The residuals of an additive model of those features are regressed on one binned candidate at a time. The candidate
    that lowers the out-of-fold error most is added, and its effect subtracted, until no candidate lowers the error
    significantly.
    """
    bins_by_candidate = {candidate: _assign_bins(sample, candidate) for candidate in candidates}
    bins_by_candidate = {
        candidate: bins
        for candidate, bins in bins_by_candidate.items()
        if len(np.unique(bins[bins > 0])) >= candidate.min_category_count
    }
    if not bins_by_candidate:
        return []
    weights = sample.rows.weights / sample.rows.weights.mean()
    residuals = _compute_residuals(sample.select_columns(roles.column_names))
    selected_candidates = set()
    while True:
        squared_errors = (residuals**2).sum(axis=1)
        best_gain = _MIN_RELATIVE_GAIN * (weights @ squared_errors)
        best_result = None
        for candidate, bins in bins_by_candidate.items():
            remainders = residuals - _predict_out_of_fold(bins, residuals, weights, sample.fold_indices)
            gains = weights * (squared_errors - (remainders**2).sum(axis=1))
            if gains.sum() > max(best_gain, _MIN_STANDARD_ERRORS * gains.std() * np.sqrt(len(gains))):
                best_gain = gains.sum()
                best_result = candidate, remainders
        if best_result is None:
            return [candidate for candidate in candidates if candidate in selected_candidates]
        candidate, residuals = best_result
        selected_candidates.add(candidate)
        del bins_by_candidate[candidate]


def _assign_bins(sample: TrialSample, candidate: DerivedColumn) -> np.ndarray:
    """Return the (n_rows,) category or quantile bin of `candidate`, from 1, or 0 if the value is missing."""
    rows = sample.select_columns({candidate.name}).rows
    if candidate.is_categorical:
        (encoded_column,) = rows.categories
        is_null = np.array([key == NULL_KEY for key in encoded_column.category_keys.to_pylist()])
        return np.where(is_null[encoded_column.indices], 0, encoded_column.indices + 1)
    values = rows.values[:, 0]
    is_present = np.isfinite(values)
    if not is_present.any():
        return np.zeros(len(values), int)
    bin_count = int(np.clip(len(values) // _ROWS_PER_BIN, 4, _MAX_BINS))
    edges = np.unique(np.quantile(values[is_present], np.arange(1, bin_count) / bin_count, method="lower"))
    # A frequent value on a bin edge, such as a difference of 0, has a separate bin.
    frequent_edges = edges[[np.count_nonzero(values == edge) * bin_count >= len(values) / 2 for edge in edges]]
    bins = 1 + np.searchsorted(edges, values) + np.searchsorted(frequent_edges, values, side="right")
    return np.where(is_present, bins, 0)


def _compute_residuals(sample: TrialSample) -> np.ndarray:
    """Return the (n_rows, n_targets) centered residuals of the class indicators under an additive model."""
    rows = sample.rows
    order = np.random.default_rng(0).permutation(len(rows.weights))  # The model's validation rows are the first.
    shuffled_rows = replace(rows, values=rows.values.astype(np.float64), weights=rows.weights / rows.weights.mean())
    additive_model = fit_additive_model(shuffled_rows.take_rows(order), sample.read_spec.feature_schema, "auto")
    residuals = (additive_model.targets - additive_model.columns @ additive_model.coefficients)[np.argsort(order)]
    return residuals - np.average(residuals, axis=0, weights=rows.weights)


def _predict_out_of_fold(
    bins: np.ndarray, residuals: np.ndarray, weights: np.ndarray, fold_indices: np.ndarray
) -> np.ndarray:
    """Return, for each row of `residuals` (n_rows, n_targets), the shrunk mean of its bin in the other folds."""
    bin_count = bins.max() + 1
    cells = fold_indices * bin_count + bins
    weighted_columns = (weights, *(weights * residuals.T))
    sums = np.column_stack([np.bincount(cells, column, FOLD_COUNT * bin_count) for column in weighted_columns])
    sums = sums.reshape(FOLD_COUNT, bin_count, -1)
    training_sums = sums.sum(axis=0) - sums
    means = training_sums[..., 1:] / (training_sums[..., :1] + _PRIOR_ROWS)
    return means[fold_indices, bins]
