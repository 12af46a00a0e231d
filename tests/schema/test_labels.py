"""Test the representations of class labels and of missing labels."""

import json
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import lda_stage
from lda_stage.sklearn import FisherLDA
from tests.helpers import (
    assert_iris_scores,
    assert_rejected,
    compute_reference_scores,
    fit_model,
    load_dataset,
    make_blobs,
    make_config,
    make_iris_table,
    make_table,
    read_output,
    read_scores,
    replace_column,
    run_cli,
    run_job,
    write_config,
    write_files,
    write_parquet,
)

X, Y = load_dataset()
IS_LABELLED = np.arange(150) % 5 > 0


def make_iris_with_labels(values):
    return replace_column(make_iris_table(), "label", values)


def add_class_names(rows, names):
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    return rows.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})


def assert_only_labelled_rows_are_fitted():
    row_counts = run_job(output__predict=True).rows
    assert (row_counts["fitted"], row_counts["unlabelled"], row_counts["written"]) == (120, 30, 150)
    assert_allclose(read_scores()[IS_LABELLED], compute_reference_scores(X[IS_LABELLED], Y[IS_LABELLED]), atol=1e-9)
    assert lda_stage.transform(make_config(output__path="other"), model="out").rows["unlabelled"] == 30


@pytest.mark.parametrize("blank", ["", " ", "\t\N{NO-BREAK SPACE}"])
def test_blank_string_is_missing_label(blank):
    write_parquet(make_iris_with_labels(np.where(IS_LABELLED, np.array(["a", "b", "c"])[Y], blank)))
    assert_only_labelled_rows_are_fitted()
    assert read_output()["label"][0].as_py() == blank


def test_blank_partition_value_is_missing_label():
    names = np.where(IS_LABELLED, np.array(["a", "b", "c"])[Y], "")
    for name in set(names):
        write_parquet(make_iris_table().drop_columns("label").filter(names == name), f"in/label={name}/part.parquet")
    assert lda_stage.plan(make_config()).classes == 3
    assert_only_labelled_rows_are_fitted()


def test_minus_one_is_missing_label_only_with_class_names():
    rows = make_iris_with_labels(np.where(IS_LABELLED, Y, -1))
    assert fit_model(rows).classes.tolist() == [-1, 0, 1, 2]
    write_files(add_class_names(rows[:70], ["a", "b"]), add_class_names(rows[70:], ["a", "b", "c"]))
    write_parquet(rows[:0])
    assert_only_labelled_rows_are_fitted()


@pytest.mark.parametrize("pair", [("cat", "Cat"), ("cat", "cat "), ("caf\xe9", "cafe\u0301"), ("1", "1.0")])
def test_near_duplicate_labels_produce_warning(pair, caplog):
    model = fit_model(make_iris_with_labels(np.array([*pair, "other"])[Y]))
    assert len(model.classes) == 3
    assert repr(sorted(pair)) in model.diagnostics["warnings"][0]
    assert "other" not in caplog.text


def test_label_that_resembles_null_produces_warning():
    assert "'nan'" in fit_model(make_iris_with_labels(np.array(["nan", "None", "NA"])[Y])).diagnostics["warnings"][0]
    assert fit_model(make_iris_with_labels(np.array(["some", "None", "NA"])[Y])).diagnostics["warnings"] == []


def test_same_label_in_float32_and_float64_is_rejected():
    rows = make_iris_with_labels(Y + 0.1)
    write_files(rows[:70], replace_column(rows[70:], "label", (Y[70:] + 0.1).astype("f4")))
    assert_rejected(3, "1.1 and 1.100000023841858", "one type")


LARGE_INTEGER = 10**37
WIDE_LABELS = {
    "uuid": pa.array([uuid.UUID(int=offset).bytes for offset in (1, 2**64, 2**127)], pa.uuid()),
    "fixed": pa.array([b"\0\xff", b"a\0", b"\xff\0"], pa.binary(2)),
    "38 digits": pa.array(
        [Decimal(-LARGE_INTEGER), Decimal(LARGE_INTEGER), Decimal(LARGE_INTEGER + 1)], pa.decimal128(38)
    ),
    "a long fraction": pa.array([Decimal(f"{10**20 + offset}.5") for offset in range(3)], pa.decimal128(38, 10)),
    "76 digits": pa.array([Decimal(-1), Decimal(10**70), Decimal(10**70 + 1)], pa.decimal256(76)),
    "nanoseconds": pa.array([-1, 1000, 1001], pa.timestamp("ns", "Asia/Tokyo")),
}


@pytest.mark.parametrize("type_name", WIDE_LABELS)
@pytest.mark.slow
def test_labels_wider_than_64_bits_round_trip(type_name, one_task_per_row_group):
    classes = WIDE_LABELS[type_name]
    settings = {"output__predict": True, "output__report": True, "checks__same_classes": True}
    write_parquet(make_iris_with_labels(classes.take(Y))[::-1], row_group_size=60)
    assert_iris_scores(**settings)
    model = lda_stage.load("out")
    assert model.labels == classes
    assert read_output()["prediction"].combine_chunks().take([149, 99, 49]) == classes
    assert (model.predict(X) == model.classes[Y]).mean() == 0.98
    assert run_job(fit__components=1, **settings).accuracy["fitted"] > 0.97  # This reuses the cached statistics.
    assert lda_stage.transform(make_config(output__path="other"), model=model).accuracy["fitted"] == 0.98
    # The CLI does not import pandas.
    process = run_cli("run", write_config(output__path="cli_output", **settings))
    assert process.returncode == run_cli("show", "cli_output").returncode == 0, process.stderr
    assert lda_stage.load("cli_output").labels == classes


@pytest.mark.parametrize(
    ("digits", "scale", "classes"),
    [(18, 0, [0, 1, 2]), (19, 0, [0, 1, 2]), (38, 0, [0, 1, 2]), (38, 18, [0.1, 1.1, 2.1])],
)
def test_wide_decimal_labels_with_small_values_become_numbers(digits, scale, classes):
    write_parquet(
        make_iris_with_labels(
            pa.array([Decimal(str(classes[class_index])) for class_index in Y], pa.decimal128(digits, scale))
        )
    )
    assert (
        run_job().accuracy["fitted"]
        == lda_stage.transform(make_config(output__path="b"), model="out").accuracy["fitted"]
        == 0.98
    )
    assert lda_stage.load("out").labels == pa.array(classes)


def test_continuous_label_is_rejected_but_many_small_classes_are_accepted():
    x, y = make_blobs()
    for values in (np.maximum(np.arange(300), 1), np.minimum(np.arange(300), 200) * 0.37):
        write_parquet(make_table(x, values))
        assert_rejected(3, "classes in 300 rows", "measurement")
    identity_labels = np.r_[np.arange(150), 150 + np.arange(150) // 2]
    assert len(fit_model(make_table(x, identity_labels)).classes) == 225
    assert len(fit_model(make_table(x, y + 0.5)).classes) == 3


@pytest.mark.parametrize("missing_label", [None, "", pd.NA, np.nan])
@pytest.mark.parametrize("convert", [list, lambda y: np.array(y, object), lambda y: pd.Series(y, dtype=object)])
def test_estimator_rejects_missing_label(missing_label, convert):
    if convert is list and missing_label is np.nan:
        missing_label = None  # NumPy converts NaN in a list of strings to the string "nan".
    with pytest.raises(ValueError, match=r"no label|contains NaN"):
        FisherLDA().fit(X, convert([missing_label, *np.array(["a", "b", "c"])[Y[1:]].tolist()]))
