"""Test the column types that Parquet writers produce, as features, labels and passthrough columns."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import lda_stage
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
    read_manifest,
    read_output,
    read_scores,
    replace_column,
    run_job,
    write_files,
    write_parquet,
)

pytestmark = pytest.mark.usefixtures("each_decoder")


def cast_column(rows, name, data_type):
    return replace_column(rows, name, rows[name].cast(data_type))


def test_feature_type_and_column_order_may_differ_between_files():
    x, y = load_dataset()
    x[:, 0] = np.r_[np.arange(30) % 2, (10 * x[30:120, 0]).round(), x[120:, 0] + 1e-9]
    rows = make_table(x, y)
    data_types = [pa.bool_(), pa.uint8(), pa.float32(), pa.decimal128(9, 2), pa.float64()]
    files = [cast_column(rows[30 * i : 30 * i + 30], "x0", data_type) for i, data_type in enumerate(data_types)]
    write_files(*files[:4], files[4].select(rows.column_names[::-1]))
    run_job()
    assert_allclose(read_scores(), compute_reference_scores(x, y), atol=1e-11)


@pytest.mark.parametrize("data_type", [pa.int32(), pa.int64(), pa.uint32()])
def test_large_integers_beside_float32_retain_precision(data_type):
    x, y = load_dataset()
    x = np.column_stack([(10 * x[:, 0]).round() + 2**30, x[:, 1:].astype("float32")])
    rows = cast_column(make_table(x, y), "x0", data_type)
    for name in ("x1", "x2", "x3"):
        rows = cast_column(rows, name, pa.float32())
    write_parquet(rows)
    run_job()
    assert_allclose(read_scores(), compute_reference_scores(x, y), atol=1e-6)


def test_null_typed_columns_and_empty_first_file_are_supported():
    null_table = pa.table({name: pa.nulls(2) for name in [*make_iris_table().column_names, "note"]})
    null_table = replace_column(replace_column(null_table, "id", [150, 151]), "label", [0, 1])
    write_files(pa.table({"other": pa.array([], pa.string())}), null_table, make_iris_table(note=["a"] * 150))
    assert_rejected(3, "part-1.parquet, row 1", "'x0'", "input.missing")
    run_job(input__missing="skip")
    assert_allclose(read_scores()[:150], compute_reference_scores(*load_dataset()), atol=1e-9)
    assert read_output().schema.field("note").type == pa.string()
    assert read_output()["ld1"].null_count == read_manifest()["rows"]["incomplete"] == 2


@pytest.mark.parametrize("name", ["x2", "label"])
def test_required_column_missing_from_one_file_is_rejected(name):
    write_files(make_iris_table()[:70], make_iris_table()[70:].drop_columns(name))
    assert_rejected(3, "part-1.parquet", repr(name))


def test_feature_stored_as_string_in_one_file_is_rejected():
    write_files(make_iris_table()[:70], cast_column(make_iris_table()[70:], "x1", pa.string()))
    assert_rejected(3, "part-1.parquet", "'x1'", "string")


def test_passthrough_columns_can_be_added_and_widened(one_task_per_row_group):
    old_rows = make_iris_table(
        n=np.ones(150, "int8"), f=np.ones(150, "float32"), tag=pa.array(["a"] * 150).dictionary_encode()
    )
    new_rows = make_iris_table(n=np.full(150, 2**40), f=np.full(150, 0.1), tag=["b"] * 150, late=["z"] * 150)
    write_files(old_rows[:70], new_rows[70:])
    assert_iris_scores()
    assert read_output().select(["n", "f", "tag", "late"]).take([0, 149]).to_pylist() == [
        {"n": 1, "f": 1.0, "tag": "a", "late": None},
        {"n": 2**40, "f": 0.1, "tag": "b", "late": "z"},
    ]


def test_passthrough_columns_without_common_type_are_rejected():
    write_files(make_iris_table(note=np.arange(150))[:70], make_iris_table(note=["a"] * 150)[70:])
    assert_rejected(3, "'note'", "part-0.parquet", "part-1.parquet")
    assert_iris_scores(output__keep="id")
    write_files(make_iris_table(note=np.full(150, 0.5))[:70], make_iris_table(note=[1] * 149 + [2**60 + 1])[70:])
    assert_rejected(3, "'note'", "part-1.parquet, row 80")


@pytest.mark.parametrize(
    "setting",
    [
        {"input__label": "lable"},
        {"input__features": ["x0", "Label_"]},
        {"input__exclude": "lable"},
        {"input__weight": "lable"},
        {"input__where": "lable > 0"},
        {"output__keep": ["lable"]},
        {"fit__holdout": {"share": 0.2, "by": "lable"}},
    ],
)
def test_misspelled_column_error_suggests_closest_name(setting):
    write_parquet(make_iris_table())
    assert_rejected(3, "Did you mean 'label'?", **setting)


@pytest.mark.parametrize(
    "names", [["a.b", "a b", "a[0]", "*"], ["^a.*$", "花弁", "Size", "size"], ["a", "a.list", '"', "?"]]
)
def test_column_names_with_special_characters_are_literal(names):
    write_parquet(make_iris_table(a0=np.zeros(150)).rename_columns(["id", "the.label", *names, "a0"]))
    predicate = " and ".join('"' + name.replace('"', '""') + '" > 0' for name in names)
    assert_iris_scores(input__label="the.label", input__features=names, input__where=predicate)
    assert lda_stage.load("out").features == names
    assert read_output().column_names == ["id", "the.label", "a0", "ld1", "ld2"]


@pytest.mark.parametrize("name", ["ld1", "ld2", "prediction", "held_out"])
def test_passthrough_column_that_collides_with_output_column_is_rejected(name):
    write_parquet(make_iris_table(**{name: np.zeros(150)}))
    assert_rejected(2, repr(name), output__predict=True, fit__holdout={"share": 0.2, "by": "id"})


def test_duplicate_feature_name_is_rejected():
    write_parquet(make_iris_table().rename_columns(["id", "label", "x0", "x1", "x1", "x3"]))
    assert_rejected(3, "two columns named 'x1'")


LABELS = {
    "text": ["a", "b", "花"],
    "bytes": [b"a", b"b", b"c"],
    "date": [dt.date(2026, 1, day) for day in (1, 2, 3)],
    "time": [dt.datetime(2026, 1, day, tzinfo=dt.UTC) for day in (1, 2, 3)],
    "float": [-1.0, 0.0, 2.0],
    "decimal": [Decimal(1), Decimal(2), Decimal(10)],
    "large": [2**60, 2**60 + 1, 2**60 + 2],
}


@pytest.mark.parametrize("type_name", LABELS)
def test_labels_of_each_type_round_trip(type_name, one_task_per_row_group):
    labels = pa.array(LABELS[type_name]).take(load_dataset()[1])
    write_parquet(replace_column(make_iris_table(), "label", labels), row_group_size=60)
    assert_iris_scores(output__predict=True, output__report=True)
    classes = ["a", "b", "c"] if type_name == "bytes" else LABELS[type_name]
    assert lda_stage.load("out").labels.to_pylist() == classes
    assert read_output()["prediction"].take([0, 50, 100]).to_pylist() == classes
    assert read_output()["label"].combine_chunks() == labels
    assert lda_stage.run(make_config(fit__components=1)).accuracy["fitted"] > 0.97  # This reuses the cached statistics.


def test_boolean_labels_work_with_priors_and_predict():
    model = fit_model(
        replace_column(make_iris_table(), "label", load_dataset()[1] > 0), fit__priors={"true": 0.5, "False": 0.5}
    )
    assert model.predict(load_dataset()[0][[0, 149]]).tolist() == [False, True]


def test_dictionary_labels_may_differ_between_files_and_have_unused_values():
    def encode_labels(rows, values):
        codes = [values.index("abc"[class_index]) for class_index in rows["label"].to_pylist()]
        return replace_column(rows, "label", pa.DictionaryArray.from_arrays(pa.array(codes, pa.int16()), values))

    write_files(
        encode_labels(make_iris_table()[:70], ["unused", "b", "a"]),
        encode_labels(make_iris_table()[70:], ["c", "b", *map(str, range(300))]),
    )
    assert_iris_scores()
    assert lda_stage.load("out").labels.to_pylist() == ["a", "b", "c"]
    assert read_output()["label"].to_pylist() == ["abc"[class_index] for class_index in load_dataset()[1]]


def test_integer_and_float_labels_unify_and_nan_is_missing():
    unlabelled_table = replace_column(
        replace_column(make_iris_table()[:3], "label", [np.nan, None, np.nan]), "id", [150, 151, 152]
    )
    zeros = replace_column(make_iris_table()[:20], "label", np.full(20, -0.0))
    write_files(
        zeros, make_iris_table()[20:70], cast_column(make_iris_table()[70:], "label", pa.float32()), unlabelled_table
    )
    assert run_job().rows == {
        "read": 153,
        "fitted": 150,
        "held_out": 0,
        "unlabelled": 3,
        "incomplete": 0,
        "written": 153,
    }
    assert_allclose(read_scores(), compute_reference_scores(*load_dataset())[np.r_[:150, :3]], atol=1e-9)


def test_incompatible_label_types_and_invalid_utf8_are_rejected():
    write_files(make_iris_table()[:70], cast_column(make_iris_table()[70:], "label", pa.string()))
    assert_rejected(3, "'label'", "part-0.parquet", "part-1.parquet")
    write_files(*[replace_column(make_iris_table(), "label", [b"a"] * 149 + [b"\xff"])] * 2)
    assert_rejected(3, "'label'", "row 150")


SPARK_VECTOR_TYPE = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)
VECTOR_TYPES = [pa.list_(pa.float64()), pa.large_list(pa.float64()), pa.list_(pa.float64(), 4), SPARK_VECTOR_TYPE]


def make_vector_array(rows, data_type):
    def to_spark_vector(i, row):
        if i % 2:
            return {"type": 1, "size": None, "indices": None, "values": row}
        indices = [j for j, value in enumerate(row) if value != 0]
        return {"type": 0, "size": len(row), "indices": indices, "values": [row[j] for j in indices]}

    return pa.array(
        [row and to_spark_vector(i, row) for i, row in enumerate(rows)] if data_type == SPARK_VECTOR_TYPE else rows,
        data_type,
    )


def test_vector_types_are_read_alone_and_mixed():
    x, y = load_dataset()
    rows = (x - x[0]).tolist()
    boundaries = [0, 40, 80, 120, 150]
    tables = [
        pa.table({"id": range(150), "label": y, "emb": make_vector_array(rows, data_type)})
        for data_type in VECTOR_TYPES
    ]
    write_files(*(table[start:stop] for table, start, stop in zip(tables, boundaries, boundaries[1:], strict=False)))
    assert_iris_scores(input__features="e*")
    for i in range(4):
        write_parquet(tables[i], f"one{i}.parquet")
        assert_iris_scores(input__features="emb", input__path=f"one{i}.parquet")
    assert pq.read_table("out/current/projection.parquet")["feature"].to_pylist() == [f"emb[{j}]" for j in range(4)]


def test_vector_and_scalar_features_can_be_interleaved():
    write_parquet(make_iris_table(mid=load_dataset()[0][:, 1:3].tolist()))
    assert_iris_scores(input__features=["x0", "mid", "x3"])
    assert_rejected(3, "element of a vector", input__features="mid", input__exclude="mid[0]")


@pytest.mark.parametrize("data_type", VECTOR_TYPES)
def test_null_vector_or_element_is_missing_value(data_type):
    x, y = load_dataset()
    rows = [None, [1.0, None, 1.0, 1.0], *x.tolist()]
    write_parquet(pa.table({"id": range(152), "label": [0, 0, *y], "emb": make_vector_array(rows, data_type)}))
    assert_rejected(3, "row 1:", "'emb[0]'", input__features="emb")
    run_job(input__features="emb", input__missing="skip")
    assert_allclose(read_scores()[2:], compute_reference_scores(x, y), atol=1e-9)


@pytest.mark.parametrize("data_type", [VECTOR_TYPES[0], SPARK_VECTOR_TYPE])
def test_vector_with_wrong_length_is_rejected_unless_filtered(data_type):
    rows = load_dataset()[0].tolist()
    rows[76] = [1.0] * 3
    rows[78] = [1.0] * 5
    write_parquet(make_iris_table(emb=make_vector_array(rows, data_type)))
    assert_rejected(3, "row 77", "'emb' has 3 elements, not 4", input__features="emb")
    assert run_job(input__features="emb", input__where="id not in (76, 78)").rows["written"] == 148


@pytest.mark.parametrize("indices", [[4], [-1], [0, 1]])
def test_sparse_vector_with_invalid_indices_is_rejected(indices):
    invalid_vector = pa.array([{"type": 0, "size": 4, "indices": indices, "values": [1.0]}], SPARK_VECTOR_TYPE)
    write_parquet(
        make_iris_table(
            emb=pa.concat_arrays(
                [make_vector_array(load_dataset()[0].tolist()[:149], SPARK_VECTOR_TYPE), invalid_vector]
            )
        )
    )
    assert_rejected(3, "row 150", "indices", input__features="emb")


@pytest.mark.parametrize("where", [None, "id >= 3"])
def test_passthrough_columns_are_unchanged(where):
    passthrough_columns = {
        "zoned": pa.array([dt.datetime(2026, 3, 1, 12)] * 150, pa.timestamp("ns", "Asia/Tokyo")),
        "money": pa.array([Decimal("12345678901234567890.12")] * 150),
        "nested": pa.array([{"a": [1, None], "b": {"c": "d"}}] * 150),
        "map": pa.array([[("k", 1)]] * 150, pa.map_(pa.string(), pa.int8())),
        "big": pa.array([2**53 + 1, None] * 75),
        "unsigned": pa.array([2**64 - 1] * 150, pa.uint64()),
        "raw": pa.array([b"\xff\x00", None] * 75),
        "long": pa.array(["text", None] * 75, pa.large_string()),
        "uuid": pa.array([bytes(16)] * 150, pa.uuid()),
        "json": pa.array(["{}"] * 150, pa.json_()),
        "span": pa.array([dt.timedelta(1)] * 150),
        "nothing": pa.nulls(150),
    }
    ordered_column = pa.DictionaryArray.from_arrays(
        pa.array([2, 0] * 75, pa.int32()), ["low", "mid", "high"], ordered=True
    )
    write_parquet(
        make_iris_table(**passthrough_columns, level=ordered_column, view=pa.array(["v"] * 150, pa.string_view()))
    )
    run_job(input__where=where)
    expected = pq.read_table("in")[3 if where else 0 :]
    assert (
        read_output().select([*passthrough_columns, "level"]).equals(expected.select([*passthrough_columns, "level"]))
    )
    assert read_output()["view"].to_pylist() == expected["view"].to_pylist()


def test_strings_of_filtered_rows_are_absent_from_output_files():
    write_parquet(make_iris_table(email=["secret@example.org", "public"] * 75))
    (part,) = read_manifest(run_job(input__where="id % 2 = 1", output__compression="none").path)["parts"]
    with open(f"out/current/{part['path']}", "rb") as file:
        assert b"secret" not in file.read()


def test_patterns_do_not_match_stored_pandas_index():
    frame = make_iris_table().to_pandas().sample(frac=1, random_state=0)
    write_files(
        *map(pa.Table.from_pandas, (frame[:50], frame[50:100].rename_axis("row"), frame[100:].reset_index(drop=True)))
    )
    assert_iris_scores(input__features="*", input__exclude="id")


def test_patterns_skip_non_numeric_columns_and_columns_in_output_keep():
    write_parquet(make_iris_table(name=["a"] * 150, when=[dt.date(2026, 1, 1)] * 150))
    assert_iris_scores(input__features="*", output__keep=["id", "x*"])
    assert read_output().column_names == ["id", "x0", "x1", "x2", "x3", "ld1", "ld2"]
    assert_rejected(3, "'y*' matches no", input__features=["x*", "y*"])
    assert_rejected(3, "'name'", "string", input__features=["x*", "name"])


@pytest.mark.parametrize("missing_value", [None, np.nan, np.inf, -np.inf])
def test_missing_value_policies_reject_skip_or_impute(missing_value):
    x, y = load_dataset()
    write_files(
        make_iris_table()[:70], replace_column(make_iris_table(), "x1", [*x[:80, 1], missing_value, *x[81:, 1]])[70:]
    )
    assert_rejected(3, "part-1.parquet, row 11", "'x1'")
    is_complete = np.arange(150) != 80

    run_job(input__missing="skip", output__predict=True)
    assert_allclose(read_scores()[is_complete], compute_reference_scores(x[is_complete], y[is_complete]), atol=1e-9)
    assert set(read_output().select(["ld1", "ld2", "prediction", "probability"]).to_pylist()[80].values()) == {None}

    run_job(input__missing="mean", fit__where="id >= 10")
    x[80, 1] = x[is_complete][10:, 1].mean()
    assert_allclose(read_scores()[10:], compute_reference_scores(x[10:], y[10:]), atol=1e-9)
    expected = read_scores()
    # The model stores the missing value policy.
    lda_stage.transform(make_config(output__path="other"), model="out")
    assert_allclose(read_scores("other/current"), expected)


def test_mean_imputation_rejects_all_null_column_and_preserves_constant_column():
    write_parquet(make_iris_table(x4=pa.nulls(150, pa.float64())))
    assert_rejected(3, "'x4'", "no mean", input__missing="mean")
    write_parquet(make_iris_table(x4=[0.1, None] * 75))
    assert_iris_scores(input__missing="mean")


def test_dictionary_indices_widen_when_categories_are_merged():
    frames = [make_table(*make_blobs(100, 4, 50, seed)).to_pandas() for seed in range(3)]
    for i, frame in enumerate(frames):
        write_parquet(
            pa.Table.from_pandas(frame.assign(label=(frame.label + 50 * i).astype(str).astype("category"))),
            f"in/{i}.pq",
        )
    assert len(fit_model().classes) == 150
    assert run_job().rows["written"] == 300


@pytest.mark.parametrize(
    ("old_value", "new_value"),
    [
        (pa.array([Decimal("123456789.12")]), pa.array([0.5], pa.float32())),
        (pa.array([Decimal("1.25")]), pa.array([2**62])),
        (pa.array([2**24 + 1], pa.int32()), pa.array([0.5], pa.float32())),
        (pa.array([0], pa.timestamp("us", "UTC")), pa.array([1], pa.timestamp("ms", "Etc/UTC"))),
    ],
)
def test_passthrough_values_are_preserved_by_type_promotion(old_value, new_value):
    write_files(
        *(
            make_iris_table(v=value.take([0] * 150))[row_slice]
            for value, row_slice in ((old_value, slice(70)), (new_value, slice(70, None)))
        )
    )
    run_job()
    for actual, expected in zip(
        read_output()["v"].take([0, 149]).to_pylist(), (old_value[0].as_py(), new_value[0].as_py()), strict=True
    ):
        assert actual == (pytest.approx(float(expected), rel=1e-15) if isinstance(actual, float) else expected)


def test_nested_list_feature_error_describes_supported_types():
    write_parquet(pa.table({"label": [0, 1], "xs": [[[1, 2], [3, 4]]] * 2}))
    assert_rejected(3, "flat lists", "xs: list<element: list<")
    assert_rejected(3, "flat lists", "'xs'", input__features="xs")


@pytest.mark.parametrize("data_type", [VECTOR_TYPES[0], VECTOR_TYPES[1], SPARK_VECTOR_TYPE])
def test_empty_vector_is_missing_value(data_type):
    x, y = load_dataset()
    empty_vectors = (
        [{"type": 1, "values": []}, {"type": 0, "size": 0, "indices": [], "values": []}]
        if data_type == SPARK_VECTOR_TYPE
        else [[], []]
    )
    column = pa.concat_arrays([pa.array(empty_vectors, data_type), make_vector_array(x.tolist(), data_type)])
    write_parquet(pa.table({"id": range(152), "label": [0, 0, *y], "emb": column}), row_group_size=2)
    assert_rejected(3, "row 1:", "input.missing", input__features="emb")
    assert run_job(input__features="emb", input__missing="skip").rows["incomplete"] == 2
    assert_allclose(read_scores()[2:], compute_reference_scores(x, y), atol=1e-9)


@pytest.mark.parametrize("data_type", VECTOR_TYPES)
def test_vector_length_is_inferred_from_selected_rows(data_type):
    x, y = load_dataset()
    excluded_rows = pa.table(
        {"id": [-1] * 6, "label": [0] * 6, "emb": pa.array([[1.0, 2.0]] * 6, pa.list_(pa.float64(), 2))}
    )
    write_files(
        excluded_rows, pa.table({"id": range(150), "label": y, "emb": make_vector_array(x.tolist(), data_type)})
    )
    assert_iris_scores(input__features="emb", input__where="id >= 0")
    assert_rejected(3, "no values", "input.where", input__features="emb", input__where="id > 999")


@pytest.mark.parametrize("number_format", ["{:.1f}", " {:.2e}", "{:.1f}%", "[{0}, -{0}]"])
def test_pattern_matching_numeric_strings_is_rejected(number_format, caplog):
    x = load_dataset()[0]
    write_parquet(
        replace_column(make_iris_table(), "x2", ["n/a", None, "oops", *map(number_format.format, x[3:, 2].tolist())])
    )
    assert_rejected(3, "'x*' matches 'x2'", "stored as strings", "input.exclude")
    assert fit_model(input__exclude="x2").features == ["x0", "x1", "x3"]
    assert caplog.text == ""
    with caplog.at_level("INFO", "lda_stage"):
        assert fit_model(input__features="*", input__exclude="id", output__path="b").features == ["x0", "x1", "x3"]
    assert "ignores non-numeric columns: 'x2'." in caplog.text


def test_warning_lists_non_numeric_columns_skipped_by_pattern(caplog):
    write_parquet(make_iris_table(x_name=["a 1"] * 150, x_day=[dt.date(2026, 1, 1)] * 150, x_void=pa.nulls(150)))
    assert_iris_scores()
    assert "ignored non-numeric columns: 'x_name', 'x_day', 'x_void'." in caplog.text
