"""Test that files with different schemas produce the same result as one consistent table."""

import datetime as dt
import json
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lda_stage
from lda_stage.cli.main import main
from lda_stage.parquet import leaf_values
from tests.helpers import (
    assert_iris_scores,
    assert_rejected,
    compute_reference_scores,
    load_dataset,
    make_config,
    make_iris_table,
    read_output,
    read_scores,
    replace_column,
    run_job,
    write_files,
    write_parquet,
)

X, Y = load_dataset()
ROW_COUNT = len(Y)
IS_FIRST_FILE = np.arange(ROW_COUNT) % 3 > 0
CODES = np.where(np.random.default_rng(0).random(ROW_COUNT) < 0.5, Y, np.arange(ROW_COUNT) // 7 % 3)
NAMES = ["cat", "dog", "eel"]
FAR_FUTURE = dt.datetime(9999, 12, 31)
NULL_TYPES = [
    pa.float32(),
    pa.bool_(),
    pa.large_string(),
    pa.timestamp("ns", "UTC"),
    pa.dictionary(pa.int8(), pa.string()),
    pa.list_(pa.string()),
    pa.struct({"other": pa.int32()}),
]


def split_table(table):
    return table.filter(IS_FIRST_FILE), table.filter(~IS_FIRST_FILE)


def set_null_columns(table, names, data_type):
    for name in names:
        table = replace_column(table, name, pa.nulls(len(table), data_type))
    return table


def read_sorted_output(output_directory="out"):
    table = read_output(f"{output_directory}/current")
    return table.take(np.argsort(table["id"]))


def transform_directory(input_directory="new", **settings):
    settings = {"input__path": input_directory, "output__path": "new_out", **settings}
    return lda_stage.transform(make_config(**settings), model="out")


@pytest.mark.parametrize("null_type", NULL_TYPES, ids=str)
def test_all_null_columns_take_type_of_other_files_in_every_role(null_type):
    drifting_columns = {
        "vector": X[:, 2:].tolist(),
        "code": np.array(NAMES)[CODES],
        "user": [f"user{index}" for index in range(ROW_COUNT)],
        "seen": [dt.date(2026, 1, 1)] * ROW_COUNT,
        "serial": 2**60 + np.arange(ROW_COUNT),
        "tags": [[1, 2]] * ROW_COUNT,
        "weather": [{"wind": value} for value in np.sin(np.arange(ROW_COUNT))],
        "mass": 1.0 + CODES,
    }
    names = [*drifting_columns, "x1", "label"]
    first_table, second_table = split_table(make_iris_table(**drifting_columns))
    settings = {
        "input__features": ["x0", "x1", "vector", "weather.wind"],
        "input__categorical": ["code"],
        "input__weight": "mass",
        "input__missing": "mean",
        "input__where": "seen IS NULL OR seen > '2025-01-01'",
        "fit__holdout": {"share": 0.2, "by": "user"},
        "output__predict": True,
    }
    for name in names:
        second_table = set_null_columns(second_table, [name], first_table.schema.field(name).type)
    write_parquet(second_table, "consistent/part-0.parquet")
    write_parquet(first_table, "consistent/part-1.parquet")
    run_job(input__path="consistent", output__path="expected", **settings)

    write_files(set_null_columns(second_table, names, null_type), first_table)
    run_job(**settings)

    assert lda_stage.load("out").model_id == lda_stage.load("expected").model_id
    # A struct column gains the fields of the other file.
    excluded_names = ["weather"] if pa.types.is_struct(null_type) else []
    assert (
        read_sorted_output()
        .drop_columns(excluded_names)
        .equals(read_sorted_output("expected").drop_columns(excluded_names))
    )


@pytest.mark.parametrize("null_type", NULL_TYPES, ids=str)
def test_transform_accepts_input_whose_columns_are_all_null(null_type):
    weather = [{"wind": value} for value in X[:, 1]]
    table = make_iris_table(vector=X[:, 2:].tolist(), code=CODES, weather=weather, note=["a"] * ROW_COUNT)
    settings = {
        "input__features": ["x0", "vector", "weather.wind"],
        "input__categorical": ["code"],
        "input__missing": "mean",
        "input__where": "note IS NULL OR note = 'a'",
        "checks__max_unseen": 1,  # No fitted row has a null `code`.
    }
    write_parquet(table)
    run_job(**settings)
    null_table = set_null_columns(table, ["x0", "vector", "code", "weather", "note", "label"], null_type)
    write_parquet(null_table, "new/part.parquet")

    result = transform_directory(**settings)

    assert result.rows["unlabelled"] == ROW_COUNT
    assert_allclose(read_scores("new_out/current"), 0, atol=1e-9)
    in_memory_table = replace_column(null_table, "weather", pa.nulls(ROW_COUNT))
    assert_allclose(lda_stage.load("out").transform(in_memory_table), 0, atol=1e-9)


def test_all_null_column_is_detected_without_statistics():
    first_table, second_table = split_table(make_iris_table(note=["a"] * ROW_COUNT))
    write_files(first_table, set_null_columns(second_table, ["note"], pa.float64()), write_statistics=False)
    assert_iris_scores(input__features="*", input__exclude="id")
    assert read_sorted_output()["note"].to_pylist() == np.where(IS_FIRST_FILE, "a", None).tolist()


@pytest.mark.parametrize("write_statistics", [True, False])
def test_one_value_in_later_row_group_is_type_conflict(write_statistics):
    first_table, second_table = split_table(make_iris_table(note=["a"] * ROW_COUNT))
    null_table = set_null_columns(second_table, ["note"], pa.float64())
    one_value_table = replace_column(second_table, "note", [None] * (len(second_table) - 1) + [1.5])
    write_files(first_table, null_table, one_value_table, row_group_size=10, write_statistics=write_statistics)
    assert_rejected(3, "'note'", "are incompatible")


def test_all_null_nested_leaves_take_type_of_other_files():
    first_table, second_table = split_table(
        make_iris_table(event=[{"count": 1, "days": [dt.date(2026, 1, 1)]}] * ROW_COUNT)
    )
    drifted_type = pa.struct({"count": pa.int64(), "days": pa.bool_(), "note": pa.string()})
    write_files(
        first_table, replace_column(second_table, "event", pa.array([{"count": 2}] * len(second_table), drifted_type))
    )
    run_job()
    events = read_sorted_output()["event"]
    assert events.type == pa.struct({"count": pa.int64(), "days": pa.list_(pa.date32()), "note": pa.string()})
    assert events[:2].to_pylist() == [
        {"count": 2, "days": None, "note": None},
        {"count": 1, "days": [dt.date(2026, 1, 1)], "note": None},
    ]


def test_all_null_file_does_not_remove_int96_from_output():
    first_table, second_table = split_table(
        make_iris_table(at=pa.array([dt.datetime(2026, 1, 1)] * ROW_COUNT, pa.timestamp("us")))
    )
    write_parquet(first_table, "in/a.parquet", use_deprecated_int96_timestamps=True)
    write_parquet(set_null_columns(second_table, ["at"], pa.timestamp("us")), "in/b.parquet")
    run_job()
    for part_path in Path("out/current/data").glob("*.parquet"):
        assert "int96" in str(pq.read_metadata(part_path).schema)


def test_consistent_schemas_read_no_statistics(monkeypatch):
    monkeypatch.setattr(leaf_values, "read_metadata", lambda split: pytest.fail(f"read {split.file_info.path} again"))
    first_table, second_table = split_table(make_iris_table(note=["a"] * ROW_COUNT, code=CODES))
    write_files(first_table, replace_column(second_table, "x0", second_table["x0"].cast(pa.float32())))
    result = run_job(input__categorical="code", input__where="note = 'a'", fit__holdout={"share": 0.2, "by": "id"})
    assert result.rows["written"] == ROW_COUNT


@pytest.mark.parametrize(
    ("coarse_type", "options"),
    [
        (pa.timestamp("us"), {}),
        (pa.timestamp("s"), {"write_statistics": False}),
        (pa.timestamp("us"), {"use_deprecated_int96_timestamps": True}),
        (pa.date32(), {}),
    ],
)
def test_timestamps_beyond_nanosecond_range_unify_to_microseconds(coarse_type, options):
    recent_timestamp = dt.datetime(2026, 1, 1, microsecond=7)
    first_table, second_table = split_table(
        make_iris_table(at=pa.array([recent_timestamp] * ROW_COUNT, pa.timestamp("ns")))
    )
    second_table = replace_column(second_table, "at", pa.array([FAR_FUTURE] * len(second_table)).cast(coarse_type))
    for name, table, write_options in (("a", first_table, {}), ("b", second_table, options)):
        nested_column = pa.StructArray.from_arrays([table["at"].combine_chunks()], ["at"])
        write_parquet(table.append_column("event", nested_column), f"in/{name}.parquet", **write_options)
    run_job(input__where=""" "at" > '2025-01-01' AND "event.at" IS NOT NULL """)
    expected = [recent_timestamp if is_first else FAR_FUTURE for is_first in IS_FIRST_FILE]
    assert read_sorted_output()["at"].to_pylist() == expected
    assert [event["at"] for event in read_sorted_output()["event"].to_pylist()] == expected


def test_nested_timestamps_in_different_zones_keep_their_instants():
    instant = dt.datetime(2026, 1, 1, tzinfo=dt.UTC)
    list_types = [pa.list_(pa.timestamp("ms", "Asia/Tokyo")), pa.list_(pa.timestamp("us", "Europe/Berlin"))]
    write_files(*(make_iris_table(times=pa.array([[instant]] * ROW_COUNT, list_type)) for list_type in list_types))
    run_job()
    assert read_sorted_output()["times"].to_pylist() == [[instant]] * 2 * ROW_COUNT


def test_nanoseconds_are_retained_or_reported():
    first_table, second_table = split_table(
        make_iris_table(at=pa.array([1_000_000_001] * ROW_COUNT, pa.timestamp("ns")))
    )
    write_files(first_table, replace_column(second_table, "at", pa.array([2] * len(second_table), pa.timestamp("us"))))
    run_job()
    assert_array_equal(read_sorted_output()["at"].cast(pa.int64()), np.where(IS_FIRST_FILE, 1_000_000_001, 2000))
    write_files(first_table, replace_column(second_table, "at", [FAR_FUTURE] * len(second_table)))
    assert_rejected(3, "'at'", "part-0.parquet, row 1", "would lose data")


def test_column_names_that_differ_in_case_are_one_column():
    first_table, second_table = split_table(make_iris_table(fee=np.arange(ROW_COUNT)))
    write_files(first_table.rename_columns({"x2": "X2", "label": "Label", "fee": "Fee"}), second_table)
    assert_iris_scores()
    assert lda_stage.load("out").features == ["x0", "x1", "x2", "x3"]
    assert read_sorted_output().column_names == ["id", "label", "Fee", "ld1", "ld2"]
    assert duckdb.sql("SELECT sum(fee) FROM 'out/current/data/*.parquet'").fetchall() == [(sum(range(ROW_COUNT)),)]
    transform_directory("in", output__keep=["id", "fee"])
    assert_array_equal(read_sorted_output("new_out")["fee"], np.arange(ROW_COUNT))
    assert_allclose(read_scores("new_out/current"), read_scores())


def test_predicate_determines_case_of_column_name():
    first_table, second_table = split_table(make_iris_table(fee=np.arange(ROW_COUNT)))
    write_files(first_table.rename_columns({"fee": "Fee"}), second_table)
    assert run_job(input__where="fee >= 10").rows["written"] == ROW_COUNT - 10


def test_column_names_that_differ_in_case_within_one_file_stay_distinct():
    write_parquet(make_iris_table(fee=[1] * ROW_COUNT, Fee=[2] * ROW_COUNT))
    run_job()
    assert read_sorted_output().select(["fee", "Fee"])[:1].to_pylist() == [{"fee": 1, "Fee": 2}]


def test_case_variants_listed_in_config_stay_distinct(caplog):
    first_table, second_table = split_table(make_iris_table(fee=np.arange(ROW_COUNT)))
    write_files(first_table.rename_columns({"fee": "Fee"}), second_table)
    run_job(output__keep=["fee", "Fee"])
    assert (read_output()["Fee"].null_count, read_output()["fee"].null_count) == (
        len(second_table),
        len(first_table),
    )
    assert "differ only in case" in caplog.text


def test_struct_fields_that_differ_in_case_are_reported():
    first_table, second_table = split_table(make_iris_table(event=[{"fee": 1}] * ROW_COUNT))
    write_files(first_table, replace_column(second_table, "event", [{"Fee": 2}] * len(second_table)))
    assert_rejected(3, "'event.fee' and 'event.Fee' differ only in case")
    assert_iris_scores(output__keep=["id"])


def encode_class_labels(table, class_names):
    """Return `table` with its label, code, tags and meta.kind columns encoded as indices into `class_names`."""
    code_map = np.array([*(class_names.index(name) for name in NAMES), -1])
    codes = code_map[table["code"]]
    table = replace_column(table, "label", code_map[table["label"]])
    table = replace_column(table, "code", codes)
    table = table.append_column("tags", pa.array(codes[:, None].tolist()))
    table = table.append_column("meta", pa.array([{"kind": code} for code in codes]))
    class_label = {"names": class_names, "_type": "ClassLabel"}
    features = {
        "label": class_label,
        "code": class_label,
        "tags": {"feature": class_label, "_type": "List"},
        "meta": {"kind": class_label},
    }
    return table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})


@pytest.mark.parametrize("category", ["code", "meta.kind"])
def test_class_codes_are_matched_by_name_at_fit(category):
    labels = np.where(np.arange(ROW_COUNT) % 10, Y, -1)
    first_table, second_table = split_table(replace_column(make_iris_table(code=CODES), "label", labels))
    write_files(
        encode_class_labels(first_table, NAMES), encode_class_labels(second_table, ["eel", "fox", "cat", "dog"])
    )
    assert run_job(input__categorical=category).rows["unlabelled"] == 15

    is_labelled = labels >= 0
    features = np.column_stack([X, CODES == 1, CODES == 2])
    expected = compute_reference_scores(features[is_labelled], Y[is_labelled])
    assert_allclose(np.abs(read_scores()[is_labelled]), np.abs(expected), atol=1e-8)
    table = read_sorted_output()
    assert_array_equal(table["label"], labels)
    assert table["tags"].to_pylist() == CODES[:, None].tolist()
    output_features = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"]
    assert output_features["label"]["names"] == output_features["tags"]["feature"]["names"] == [*NAMES, "fox"]


def test_class_codes_are_matched_by_name_at_transform():
    write_parquet(encode_class_labels(make_iris_table(code=CODES), NAMES))
    run_job(input__categorical="code", output__predict=True)
    renumbered_table = encode_class_labels(make_iris_table(code=CODES), ["dog", "eel", "cat"])
    write_parquet(renumbered_table, "new/part.parquet")
    transform_directory(output__predict=True)
    assert (
        read_sorted_output("new_out")
        .drop_columns(["tags", "meta"])
        .equals(read_sorted_output().drop_columns(["tags", "meta"]))
    )
    assert_allclose(lda_stage.load("out").transform(renumbered_table), read_scores())


def test_reference_is_compared_and_aligned_by_class_name():
    write_parquet(encode_class_labels(make_iris_table(code=CODES), NAMES))
    run_job(input__categorical="code")
    expected = read_scores()
    write_parquet(encode_class_labels(make_iris_table(code=CODES), ["fox", "eel", "cat", "dog"]))
    run_job(input__categorical="code", fit__align=True, checks__max_drift=1e-6, checks__same_classes=True)
    assert_allclose(read_scores(), expected, atol=1e-8)


def test_model_is_not_reused_after_its_class_names_change():
    table = make_iris_table(code=CODES)
    write_parquet(encode_class_labels(table, NAMES))
    run_job()
    swapped_metadata = encode_class_labels(table, NAMES[::-1]).schema.metadata
    write_parquet(encode_class_labels(table, NAMES).replace_schema_metadata(swapped_metadata))
    run_job(fit__keep_within=0.5)
    assert lda_stage.load("out").class_names == {"label": tuple(NAMES[::-1])}


def test_class_names_do_not_change_model_id():
    write_parquet(make_iris_table(code=CODES))
    run_job(input__categorical="code", output__path="unnamed")
    write_parquet(encode_class_labels(make_iris_table(code=CODES), NAMES))
    run_job(input__categorical="code")
    assert lda_stage.load("out").class_names == {"label": tuple(NAMES), "code": tuple(NAMES)}
    assert lda_stage.load("out").model_id == lda_stage.load("unnamed").model_id


def test_model_without_class_names_scores_by_code():
    write_parquet(make_iris_table(code=CODES))
    run_job(input__categorical="code")
    write_parquet(encode_class_labels(make_iris_table(code=CODES), NAMES), "new/a.parquet")
    transform_directory()
    assert_allclose(read_scores("new_out/current"), read_scores())
    write_parquet(encode_class_labels(make_iris_table(code=CODES), NAMES[::-1]), "new/b.parquet")
    with pytest.raises(lda_stage.DataError, match=r"b\.parquet numbers .* the model stores no class names"):
        transform_directory()


def test_cached_statistics_are_not_reused_under_another_numbering():
    first_table, second_table = split_table(make_iris_table(code=CODES))
    write_parquet(encode_class_labels(second_table, NAMES[::-1]), "in/day=2/part.parquet")
    run_job()
    write_parquet(encode_class_labels(first_table, NAMES), "in/day=1/part.parquet")
    assert_iris_scores()


def test_ambiguous_or_unnamed_class_codes_are_reported():
    table = make_iris_table(code=CODES)
    write_files(encode_class_labels(table, NAMES), encode_class_labels(table, NAMES[::-1]), table)
    assert_rejected(3, "'label'", "part-1.parquet numbers", "part-2.parquet has no class names")
    invalid_table = replace_column(encode_class_labels(table, NAMES[::-1]), "label", np.where(Y == 1, 7, Y))
    write_parquet(invalid_table, "in/part-2.parquet")
    assert_rejected(3, "part-2.parquet, row 51", "class code 7, expected -1 to 2")


def test_int128_columns_block_only_run_that_uses_them():
    frame = pl.from_arrow(make_iris_table()).with_columns(
        checksum=pl.col("id").cast(pl.Int128),
        nested=pl.struct(pl.col("id").cast(pl.UInt128)),
        level=pl.lit("low", pl.Enum(["low", "high"])),
    )
    Path("in").mkdir()
    frame.write_parquet("in/part.parquet")
    assert_iris_scores(output__keep=["id", "level"])
    assert pl.read_parquet("out/current/data").schema["level"] == frame.schema["level"]
    assert_rejected(3, "part.parquet stores 'checksum' as a 128-bit integer", "output.keep")
    assert_rejected(3, "'nested' as a 128-bit integer", output__keep=["nested"])
    assert_rejected(3, "'checksum' as a 128-bit integer", input__features=["x*", "check*"], output__keep=["id"])
    assert_iris_scores(input__features="*", input__exclude=["checksum", "nested"], output__keep=["id"])


def test_duplicate_column_names_block_only_run_that_uses_them():
    write_parquet(make_iris_table(note=["a"] * ROW_COUNT).append_column("note", pa.array(Y)))
    assert_iris_scores(output__keep=["id"])
    assert_rejected(3, "two columns named 'note'")


def test_unordered_categories_of_excluded_rows_are_not_written():
    addresses = pl.Series([f"user{index}@example.com" for index in range(ROW_COUNT)], dtype=pl.Categorical)
    frame = pl.from_arrow(make_iris_table()).with_columns(
        email=addresses, level=pl.lit("low", pl.Enum(["low", "high"]))
    )
    frame = frame.with_columns(contact=pl.struct("email"))
    Path("in").mkdir()
    frame.write_parquet("in/part.parquet")
    run_job(input__where="id <> 7", output__compression="none")
    (part_path,) = Path("out/current/data").glob("*.parquet")
    assert b"user8@" in part_path.read_bytes()
    assert b"user7@" not in part_path.read_bytes()
    names = ["email", "level", "contact"]
    assert pl.read_parquet(part_path, columns=names).equals(frame.filter(pl.col("id") != 7).select(names))


def test_init_accepts_drifting_files(capsys):
    first_table, second_table = split_table(make_iris_table(code=CODES, note=["a", "b"] * (ROW_COUNT // 2)))
    second_table = set_null_columns(second_table, ["note"], pa.float64()).rename_columns({"x2": "X2"})
    write_files(encode_class_labels(first_table, NAMES), encode_class_labels(second_table, NAMES[::-1]))
    assert main(["init", "in", "--label", "label"]) == 0
    Path("job.yaml").write_text(capsys.readouterr().out)
    model = lda_stage.load(lda_stage.run("job.yaml").path)
    assert "x2" in model.features
    assert "keep:" not in Path("job.yaml").read_text()


def test_date_category_accepts_midnight_timestamps():
    dates = pa.array([dt.date(2026, 1, 1 + code) for code in CODES])
    first_table, second_table = split_table(make_iris_table(cohort=dates))
    write_files(first_table, replace_column(second_table, "cohort", second_table["cohort"].cast(pa.timestamp("ns"))))
    run_job(input__categorical="cohort")
    write_parquet(make_iris_table(cohort=dates.cast(pa.timestamp("ms"))), "new/part.parquet")
    transform_directory()
    assert_allclose(read_scores("new_out/current"), read_scores())
    assert lda_stage.load("out").features[4:] == [f"cohort=2026-01-0{day}" for day in (1, 2, 3)]


def test_warning_recommends_input_categorical_only_for_categories(caplog):
    write_parquet(make_iris_table(x_name=["Ada"] * ROW_COUNT, x_age=pa.array(Y, pa.duration("s"))))
    run_job()
    assert "'x_name'. Add to input.categorical" in caplog.text
    assert "'x_age'. Store as numbers" in caplog.text
