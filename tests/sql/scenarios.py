"""Seeded random tables, and the scores of the batch job, which every other scoring interface must reproduce.

An interface is a function from a `Scenario` to a (n_rows, n_components) array in `id` order, with NaN for null.
"""

import datetime
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

import lda_stage
from lda_stage.dataset.partitioning import HIVE_NULL, format_partition_directory
from lda_stage.sql import build_query
from tests.helpers import make_config, read_output, read_scores, write_parquet

MISSING_RULES = ("mean", "skip", "error")
STRINGS = ["a", "A", "a ", "", "None", "O'Hare", "back\\slash", "${x}", "\x1b\x9b\n", "naïve 雪", "(other)", "unseen"]
DATES = [datetime.date(2026, 1, day) for day in range(1, 5)]
# The type and the values of each categorical column. The last value is never fitted.
CATEGORIES = {
    "string": (pa.string(), [None, *STRINGS]),
    "dictionary": (pa.dictionary(pa.int32(), pa.string()), ["x", "y", None, "z"]),
    "bytes": (pa.binary(), ["München".encode(), b"\\x41", None, b"unseen"]),
    "integer": (pa.int64(), [-1, 0, 2**53, 2**53 + 1, None, 7]),
    "integral float": (pa.float64(), [1.0, 2.0, np.nan, None, 3.0]),
    "infinite float": (pa.float32(), [1.0, -4.0, np.nan, np.inf]),
    "bool": (pa.bool_(), [True, False, None]),
    "date": (pa.date32(), [None, *DATES]),
}
# The directory values of a partition key. The last value is never fitted.
PARTITION_VALUES = [
    ["2026-01-01", "2026-01-02", "None", "2026-01-03"],
    ["01", "02", HIVE_NULL, "03"],
    ["1.0", "2.0", "nan", "3.0"],
    ["0.50", "1.25", HIVE_NULL, "0.75"],
    ["True", "False", "None", HIVE_NULL],
    ["New York", "a/b", HIVE_NULL, "None"],
    ["2026-01-01 08:00:00", "2026-01-01 09:30:00", HIVE_NULL, "2026-01-01 10:00:00"],
    ["2026-01-01", "2026-01-02", HIVE_NULL, "2026-01-03"],
    ["-1", "7", "<NA>", "8"],
    ["1", "2", "3", "None"],
]
# The basis and the partition values of each seed. The missing-value rules alternate.
_VARIANTS = [
    *(("linear", values) for values in [*PARTITION_VALUES, None, None]),
    ("spline", None),
    ("rbf", PARTITION_VALUES[0]),
    ("rbf", None),
    ("rbf", PARTITION_VALUES[1]),
]
SEEDS = range(len(_VARIANTS))
SPARK_SEEDS = [0, 1, 2, 10, 12, 13]  # each missing-value rule and basis; Spark plans a query in seconds
QUERY_COLUMNS = ["ld1", "ld2", "prediction", "probability"]
_FITTED_ROW_COUNT = 90  # for each file
_SCORED_ROW_COUNT = 40


@dataclass(frozen=True)
class Scenario:
    model: lda_stage.Model
    directory: Path  # of the Parquet files to score, which have footer statistics
    table: pa.Table  # the same rows, with the partition key as a string column
    expected_scores: np.ndarray
    expected_predictions: list  # with None for a skipped row
    expected_probabilities: np.ndarray  # of the predicted classes

    def build_query(self, dialect):
        return build_query(self.model, "events", dialect, "ld", predict=True)

    def assert_predictions(self, predictions, probabilities):
        assert list(predictions) == self.expected_predictions
        np.testing.assert_allclose(np.array(probabilities, float), self.expected_probabilities, atol=1e-9, rtol=0)

    def assert_query_rows(self, rows):
        """Check `rows` of the columns QUERY_COLUMNS, in `id` order."""
        *scores, predictions, probabilities = zip(*rows, strict=True)
        self.assert_scores(np.array(scores, float).T)
        self.assert_predictions(predictions, probabilities)

    def assert_scores(self, actual_scores):
        np.testing.assert_allclose(np.array(actual_scores, float), self.expected_scores, atol=1e-9, rtol=0)


def build_scenario(seed, root):
    """Fit a model below `root`, and score other rows with the `transform` command."""
    generator = np.random.default_rng(seed)
    missing = MISSING_RULES[seed % len(MISSING_RULES)]
    basis, partition_values = _VARIANTS[seed]
    partition_values = partition_values or [None] * 4
    tables = []
    for index, value in enumerate(partition_values):
        file_path = Path(format_partition_directory({"key": value}) if value else "", f"part-{index}.parquet")
        row_group_size = int(generator.choice([3, 16, 1000]))
        if index < len(partition_values) - 1:
            write_parquet(_make_rows(generator, index, missing, is_fitted=True), root / "fitted" / file_path)
        table = _make_rows(generator, index, missing, is_fitted=False)
        write_parquet(table, root / "scored" / file_path, row_group_size=row_group_size)
        key = pa.array([None if value == HIVE_NULL else value] * len(table), pa.string())
        tables.append(table.append_column("key", key) if value else table)

    features = ["double", *_choose_subset(generator, ["float", "count", "price", "flag", "vector", "nested.number"])]
    categorical = _choose_subset(generator, [*CATEGORIES, "nested.category"])
    if partition_values[0]:
        categorical.append("key")
    settings = {
        "input__features": features,
        "input__categorical": categorical,
        "input__missing": missing,
        "input__max_categories": int(generator.choice([3, 100])),
        "fit__shrinkage": 0.1,
        "fit__basis": basis,
    }
    fit_result = lda_stage.fit(
        make_config(**settings, input__path=str(root / "fitted"), output__path=str(root / "model"))
    )
    scoring_config = make_config(
        **settings, input__path=str(root / "scored"), output__path=str(root / "scores"), output__predict=True
    )
    result = lda_stage.transform(scoring_config, model=fit_result.path)
    expected_scores = read_scores(result.path)
    is_skipped = np.isnan(expected_scores[:, 0])
    assert is_skipped.any() == (missing == "skip")
    assert not is_skipped.all()
    model = lda_stage.load(fit_result.path)
    assert ("kernel(0)" in model.features) == (basis == "rbf")
    output = read_output(result.path).select(["id", "prediction", "probability"]).sort_by("id")
    predictions = output["prediction"].to_pylist()
    probabilities = output["probability"].to_numpy()
    return Scenario(model, root / "scored", pa.concat_tables(tables), expected_scores, predictions, probabilities)


def _choose_subset(generator, names):
    return [name for name in names if generator.random() < 0.7]


def _make_rows(generator, file_index, missing, *, is_fitted):
    row_count = _FITTED_ROW_COUNT if is_fitted else _SCORED_ROW_COUNT
    labels = generator.integers(0, 3, row_count)
    missing_fraction = 0 if missing == "error" else 0.06

    def insert_missing(values, replacements=(None,)):
        indices = generator.integers(0, len(replacements), len(values))
        is_missing = generator.random(len(values)) < missing_fraction
        return [replacements[i] if flag else value for value, i, flag in zip(values, indices, is_missing, strict=True)]

    def make_floats(signal):
        return insert_missing((signal + generator.normal(size=len(signal))).tolist(), (None, np.nan, np.inf, -np.inf))

    def make_categories(data_type, values):
        indices = generator.integers(0, len(values) - is_fitted, row_count)
        return pa.array([values[index] for index in indices], data_type)

    counts = generator.integers(0, 9, row_count) + labels
    vectors = [make_floats(np.array([label == 1, 0, label])) for label in labels]
    fields = {"number": pa.array(make_floats(-labels)), "category": make_categories(*CATEGORIES["string"])}
    is_null_struct = pa.array(generator.random(row_count) < missing_fraction)
    columns = {
        "id": 1000 * file_index + np.arange(row_count),
        "label": labels,
        "double": pa.array(make_floats(1e4 + labels)),
        "float": pa.array(make_floats(labels % 2), pa.float32()),
        "count": pa.array(insert_missing(counts.tolist()), pa.int16()),
        "price": pa.array(insert_missing((counts**2).tolist()), pa.int16()).cast(pa.decimal128(9, 2)),
        "flag": pa.array(insert_missing((generator.random(row_count) < 0.4).tolist()), pa.bool_()),
        "vector": pa.array(insert_missing(vectors, (None, [])), pa.list_(pa.float32())),
        "nested": pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=is_null_struct),
    }
    return pa.table(columns | {name: make_categories(*arguments) for name, arguments in CATEGORIES.items()})
