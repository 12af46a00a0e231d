"""Generate data on which unguarded float32 products are inaccurate, and measure the difference between two fits."""

import warnings
from dataclasses import dataclass
from unittest import mock

import numpy as np

from lda_stage.fisher.accumulator import Accumulator
from lda_stage.sklearn import FisherLDA

N_ROWS = 12_000
N_FEATURES = 96
N_CLASSES = 5


def make_gaussian_rows(rng, n_rows=N_ROWS, n_features=N_FEATURES, n_classes=N_CLASSES):
    y = rng.integers(n_classes, size=n_rows)
    return rng.normal(size=(n_rows, n_features)) + rng.normal(0, 0.3, (n_classes, n_features))[y], y


def correlate_columns(x, y, rng):
    rotation = np.linalg.qr(rng.normal(size=(x.shape[1],) * 2)).Q
    return x * np.geomspace(1, 0.15, x.shape[1]) @ rotation


def apply_layer_norm(x, y, rng):
    x = x.astype(np.float32)
    gains, biases = rng.uniform(0.5, 2, (2, x.shape[1])).astype(np.float32)
    return (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True) * gains + biases


def set_degenerate_columns(x, y, rng):
    x[:, [3, 40]] *= [1e-33, 3e-9]
    x[:, 7], x[:, 9] = 0.25, x[:, 9] * 1e25
    return x


def binarize_values(x, y, rng):
    return x > rng.uniform(-1, 2, x.shape[1])


def standardize_correlated_flags(x, y, rng):
    x[:, 1::2] = np.where(rng.random(x[:, 1::2].shape) < 0.98, x[:, ::2][:, : x.shape[1] // 2], x[:, 1::2])
    x = (x > 0.5) * 1.0
    return (x - x.mean(axis=0)) / x.std(axis=0)


def quantize_correlated_columns(x, y, rng):
    return (30 * correlate_columns(x, y, rng)).round().clip(-128, 127)


def round_values(x, y, rng):
    return x.round(1)


def add_collinear_columns(x, y, rng):
    x = x.astype(np.float32)
    x[:, 10], x[:, 20], x[:, 30] = x[:, 0], x[:, 1] + x[:, 2], x[:, 40:60].mean(axis=1)
    return x


def add_tiny_difference(x, y, rng, size=1e-4):
    x[:, 1] = x[:, 0] + size * (2 * y + rng.normal(size=len(y)))
    return x


def add_small_difference(x, y, rng):
    return add_tiny_difference(x, y, rng, 0.08)


def leak_label(x, y, rng):
    x[:, 5] = 0.1 * y
    return x


def leak_label_in_sum(x, y, rng):
    x = x.astype(np.float32)
    x[:, 5] = x[:, 6] + x[:, 7] + y
    return x


def add_large_offsets(x, y, rng):
    return x + 10.0 ** rng.uniform(0, 5, x.shape[1])


def add_late_outlier(x, y, rng):
    x[-5, 11] = 1e9
    return x


def add_late_outlier_row(x, y, rng):
    x[-5] *= 1e4
    return x


def add_late_overflow(x, y, rng):
    x[-5, 11] = 1e30
    return x


def add_late_tiny_values(x, y, rng):
    x[:, 11] *= 1e-30 * (np.arange(len(x)) > 0.8 * len(x))
    return x


def duplicate_column_in_first_half(x, y, rng):
    x[: len(x) // 2, 10] = x[: len(x) // 2, 0]
    return x


def sort_by_class_and_add_drift(x, y, rng):
    order = y.argsort(kind="stable")
    x = x[order]
    y[:] = y[order]
    return x + np.linspace(0, 5, len(x))[:, None] * rng.normal(size=x.shape[1])


def keep_rows_unchanged(x, y, rng):
    return x


# FLOAT32_TRANSFORMS must stay on the float32 path. OTHER_TRANSFORMS may fall back to float64.
FLOAT32_TRANSFORMS = [
    keep_rows_unchanged,
    correlate_columns,
    apply_layer_norm,
    set_degenerate_columns,
    binarize_values,
    round_values,
    add_collinear_columns,
    add_tiny_difference,
    quantize_correlated_columns,
    add_large_offsets,
    add_late_outlier,
    duplicate_column_in_first_half,
    sort_by_class_and_add_drift,
]
OTHER_TRANSFORMS = [
    standardize_correlated_flags,
    add_small_difference,
    add_late_outlier_row,
    add_late_overflow,
    add_late_tiny_values,
]
REJECTED_TRANSFORMS = [leak_label, leak_label_in_sum]


def make_rows(transform, seed=0, **shape):
    rng = np.random.default_rng(seed)
    x, y = make_gaussian_rows(rng, **shape)
    return transform(x, y, rng).astype(np.float32), y


@dataclass(frozen=True)
class FitOutcome:
    model: object  # This is the error message if the fit was rejected.
    warnings: list
    is_fast: bool = False


def fit_in_memory(x, y, precision, weights=None, **settings):
    guards = []
    original_finalize = Accumulator.finalize

    def record_guard(self, labels):
        guards.append(self._guard)
        return original_finalize(self, labels)

    spy = mock.patch.object(Accumulator, "finalize", record_guard)
    with warnings.catch_warnings(record=True) as caught_warnings, spy:
        warnings.simplefilter("always")
        try:
            lda = FisherLDA(precision=precision, **settings).fit(x, y, weights)
        except ValueError as error:
            return FitOutcome(str(error), [])
    return FitOutcome(lda.to_model(), [str(warning.message) for warning in caught_warnings], guards[-1] is not None)


def compute_errors(fast_model, exact_model, x):
    """Return the maximum relative eigenvalue error, and the maximum score error in within-class standard deviations."""
    eigenvalues = exact_model.eigenvalues
    eigengaps = np.minimum(-np.diff(eigenvalues, append=0), -np.diff(eigenvalues, prepend=np.inf))
    is_separated = eigengaps > 0.01 * eigenvalues
    actual = fast_model.transform(x)[:, is_separated]
    expected = exact_model.transform(x)[:, is_separated]
    # The error of an outlier row is relative to its own magnitude.
    row_scales = np.abs(expected).max(axis=1, keepdims=True) / 10
    scales = np.maximum(exact_model.discriminant.within_sd[is_separated], row_scales)
    return np.abs(fast_model.eigenvalues / eigenvalues - 1).max(), (np.abs(actual - expected) / scales).max(initial=0)
