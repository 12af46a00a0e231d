"""Test that each query engine reads passthrough columns of the output as it reads those of the input."""

import datetime as dt
import json
from decimal import Decimal
from pathlib import Path

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lda_stage
from lda_stage.parquet import row_group_buffer
from tests.helpers import (
    assert_iris_scores,
    assert_rejected,
    make_blobs,
    make_iris_table,
    make_table,
    read_manifest,
    read_output,
    run_cli,
    run_job,
    write_config,
    write_files,
    write_parquet,
)

OUTPUT_GLOB = "out/current/data/*.parquet"
INT96_OPTIONS = {"use_deprecated_int96_timestamps": True, "store_schema": False}


def write_with_duckdb(columns, name="part", rows=None, options=""):
    Path("in").mkdir(exist_ok=True)
    connection = duckdb.connect()
    connection.register("iris", make_iris_table() if rows is None else rows)
    connection.sql(f"COPY (SELECT *, {columns} FROM iris) TO 'in/{name}.parquet' (FORMAT parquet{options})")


def assert_duckdb_round_trip(*names, where="true"):
    connection = duckdb.connect()
    connection.sql("SET TimeZone = 'America/New_York'")
    select_list = ", ".join(f"typeof({name}), {name}::VARCHAR" for name in names)
    queries = (
        f"SELECT {select_list} FROM read_parquet('{path}', union_by_name = true) WHERE {where} ORDER BY id"
        for path in ("in/*", OUTPUT_GLOB)
    )
    expected, actual = (connection.sql(query).fetchall() for query in queries)
    assert actual == expected
    return actual


LOGICAL_TYPE_EXPRESSIONS = {
    "INTERVAL": "to_days(id::INT) + to_months(2)",
    "VARIANT": "{'a': id, 'b': [id::VARCHAR]}::VARIANT",
    "TIME WITH TIME ZONE": "'10:00:00+02'::TIMETZ",
    "GEOMETRY": "('POINT(' || id || ' 2)')::GEOMETRY",
    "INTERVAL[]": "[to_hours(id), NULL]",
    "STRUCT": "{'note': 'a', 'wait': to_days(1), 'by': map {'k': '01:00:00+00'::TIMETZ}}",
    "JSON": "('{\"a\": ' || id || '}')::JSON",
}


@pytest.mark.parametrize("where", ["true", "id % 3 > 0"])
@pytest.mark.parametrize("type_name", LOGICAL_TYPE_EXPRESSIONS)
def test_parquet_logical_types_are_preserved(type_name, where):
    write_with_duckdb(f"{LOGICAL_TYPE_EXPRESSIONS[type_name]} AS c", "a", make_iris_table()[:70])
    write_with_duckdb(f"{LOGICAL_TYPE_EXPRESSIONS[type_name]} AS c", "b", make_iris_table()[70:140])
    write_parquet(make_iris_table()[140:], "in/c.parquet")
    run_job(input__where=where)
    assert assert_duckdb_round_trip("c", where=where)[0][0].startswith(type_name)


def test_native_geometry_is_preserved_and_interval_is_filterable():
    write_with_duckdb(
        f"{LOGICAL_TYPE_EXPRESSIONS['GEOMETRY']} AS g, {LOGICAL_TYPE_EXPRESSIONS['INTERVAL']} AS wait",
        options=", GEOPARQUET_VERSION 'NONE'",
    )
    run_job()
    assert len(assert_duckdb_round_trip("g", where="wait > INTERVAL 200 DAYS")) == 9


def test_conflicting_logical_types_are_rejected_and_omitted_by_init():
    write_with_duckdb("'10:00:00+02'::TIMETZ AS opens, {'a': 1}::VARIANT AS v, 1 AS n", "a", make_iris_table()[:70])
    write_with_duckdb("'10:00:00'::TIME AS opens, {'b': 'x'}::VARIANT AS v, 'one' AS n", "b", make_iris_table()[70:])
    assert_rejected(3, "'opens'", "TIMETZ", "a.parquet", "b.parquet", "output.keep", output__keep="opens")
    assert_rejected(3, "'v'", "VARIANT", output__keep="v")
    assert_iris_scores(output__keep=["id", "label"])
    Path("job.yaml").write_text(run_cli("init", "in", "--label", "label").stdout)
    assert read_output(lda_stage.run("job.yaml").path).column_names == ["id", "label", "ld1", "ld2", "held_out"]


TIMES = [dt.datetime(2026, 3, 8, 2, 30, 0, 123456), dt.datetime(9999, 12, 31, 23, 59, 59, 999999), None] * 50


def test_int96_and_other_timestamp_types_are_preserved():
    int96_columns = {"seen": TIMES, "events": [[{"at": time}] for time in TIMES]}
    int64_columns = {
        unit + (zone or ""): pa.array(TIMES[:1] * 150).cast(pa.timestamp(unit, zone), safe=False)
        for unit in ("ms", "us", "ns")
        for zone in (None, "UTC")
    }
    int64_columns["nested"] = pa.array([{"days": TIMES[:1]}] * 150)
    write_parquet(make_iris_table(**int96_columns)[:70], "in/a.parquet", **INT96_OPTIONS)
    write_parquet(make_iris_table(**int64_columns)[70:], "in/b.parquet")
    run_job()
    assert_duckdb_round_trip(*int96_columns, *int64_columns)
    (part,) = Path().glob(OUTPUT_GLOB)
    int96_paths = [column.path for column in pq.ParquetFile(part).schema if column.physical_type == "INT96"]
    assert int96_paths == ["seen", "events.list.element.at"]
    table = pq.read_table(part, coerce_int96_timestamp_unit="us")
    assert table["seen"].to_pylist()[:70] == pl.read_parquet(part)["seen"].to_list()[:70] == TIMES[:70]
    assert table.select(list(int64_columns))[70:].equals(pq.read_table("in/b.parquet").select(list(int64_columns)))


def test_int96_unifies_with_utc_timestamps():
    write_parquet(make_iris_table(seen=TIMES)[:70], "in/a.parquet", **INT96_OPTIONS)
    utc_timestamps = pa.array(TIMES, pa.timestamp("us", "UTC"))
    write_parquet(make_iris_table(seen=(utc_timestamps))[70:], "in/b.parquet")
    run_job()
    assert read_output()["seen"].combine_chunks() == utc_timestamps


@pytest.mark.parametrize("wrap", [lambda times: times, lambda times: pa.StructArray.from_arrays([times], ["at"])])
def test_int96_nanoseconds_are_rejected_instead_of_truncated(wrap):
    rows = make_iris_table(seen=wrap(pa.array([0] * 149 + [1], pa.timestamp("ns"))))
    write_parquet(rows, **INT96_OPTIONS)
    assert_rejected(3, "'seen'", "nanoseconds", "part.parquet", "output.keep")
    assert_iris_scores(output__keep="id")
    write_parquet(rows)
    run_job()
    assert read_output()["seen"] == rows["seen"]


def test_range_index_in_footer_becomes_column(one_task_per_row_group):
    frame = make_iris_table().to_pandas()
    index = pd.RangeIndex(5000, 4700, -3, name="customer")
    Path("in").mkdir()
    frame[:100].set_axis(index).to_parquet("in/a.parquet", row_group_size=30)
    frame[100:140].set_axis(pd.Index(np.arange(40) ** 2, name="customer")).to_parquet("in/b.parquet")
    frame[140:].set_axis(index[:10]).to_parquet("in/c.parquet")
    assert_iris_scores(input__features="*", input__exclude="id")
    assert read_output()["customer"].to_pylist() == [*index, *np.arange(40) ** 2, *index[:10]]
    run_job(input__where="customer % 2 = 0", fit__holdout={"by": "customer", "share": 0.2})
    assert read_output()["customer"].to_pylist() == [*index[::2], *np.arange(0, 40, 2) ** 2, *index[:10:2]]


def test_range_indexes_of_coalesced_files_are_preserved():
    frame = make_iris_table().to_pandas().rename_axis("row")
    write_files(*(pa.Table.from_pandas(frame[start : start + 30]) for start in range(0, 150, 30)))
    run_job()
    assert read_output()["row"].to_pylist() == list(range(150))


def test_unnamed_or_stale_range_index_is_ignored():
    frame = make_iris_table().to_pandas()
    write_files(pa.Table.from_pandas(frame[:70]), pa.Table.from_pandas(frame.rename_axis("row"))[70:])
    run_job()
    assert read_output().column_names == ["id", "label", "ld1", "ld2"]


def test_pandas_dtypes_round_trip_and_period_is_not_feature():
    extra_columns = {
        "x_month": pd.period_range("2026-01", periods=150, freq="M"),
        "big": pd.array([2**53 + 1, None] * 75, "Int64"),
        "flag": pd.array([True, None] * 75, "boolean"),
        "bin": pd.interval_range(0, 150),
        "level": pd.Categorical(["high", "low"] * 75, ["low", "mid", "high"], ordered=True),
        "money": pd.array([Decimal("1.50")] * 150, pd.ArrowDtype(pa.decimal128(9, 2))),
    }
    frame = make_iris_table().to_pandas().assign(**extra_columns)
    write_files(*map(pa.Table.from_pandas, (frame[:70], frame[70:])))
    # The CLI does not import pandas.
    assert run_cli("run", write_config(output__path="cli_output")).returncode == 0
    assert_iris_scores()
    for path in ("out", "cli_output"):
        assert len(lda_stage.load(path).features) == 4
        pd.testing.assert_frame_equal(
            pd.read_parquet(f"{path}/current/data")[list(extra_columns)], pd.read_parquet("in")[list(extra_columns)]
        )
    assert dd.read_parquet("out/current/data")["big"].max().compute() == 2**53 + 1


def test_periods_with_different_frequencies_are_rejected():
    frames = (
        make_iris_table().to_pandas().assign(when=pd.period_range("2026", periods=150, freq=freq)) for freq in "MD"
    )
    write_files(*map(pa.Table.from_pandas, frames))
    assert_rejected(3, "'when'")
    process = run_cli("run", write_config())
    assert process.returncode == 3
    assert "'when'" in process.stderr


def test_polars_dtypes_round_trip():
    Path("in").mkdir()
    level = pl.Series(["high", "low"] * 75)
    frame = pl.from_arrow(make_iris_table()).with_columns(
        level=level.cast(pl.Enum(["low", "mid", "high"])),
        tag=level.cast(pl.Categorical),
        pair=pl.Series([["a", "b"]] * 150, dtype=pl.Array(pl.String, 2)),
    )
    frame[:71].write_parquet("in/a.parquet")
    frame[71:].write_parquet("in/b.parquet")
    run_job()
    assert pl.read_parquet(OUTPUT_GLOB).select("level", "tag", "pair").equals(frame.select("level", "tag", "pair"))
    assert pl.read_parquet(OUTPUT_GLOB).schema["level"] == frame.schema["level"]


def test_hugging_face_features_of_passthrough_columns_are_preserved():
    passthrough_features = {"label": {"names": ["a", "b", "c"], "_type": "ClassLabel"}, "image": {"_type": "Image"}}
    features = passthrough_features | {"x0": {"dtype": "float64", "_type": "Value"}}
    rows = make_iris_table(image=[{"bytes": b"a", "path": None}] * 150)
    write_parquet(
        rows.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}}), "geo": "[1"})
    )
    run_job()
    assert json.loads(read_output().schema.metadata[b"huggingface"]) == {"info": {"features": passthrough_features}}


def make_ordered_array(values, categories):
    return pa.array(pd.Categorical(values, categories, ordered=True))


def test_ordered_categories_are_merged_across_files_or_rejected():
    def write_category_files(*categories):
        write_files(
            *(
                make_iris_table(level=make_ordered_array(file_categories[-1:] * 150, file_categories))[
                    50 * i : 50 * i + 50
                ]
                for i, file_categories in enumerate(categories)
            )
        )

    write_category_files(["high"], ["low", "mid"], ["low", "mid", "high"])
    run_job()
    level = pd.read_parquet("out/current/data")["level"]
    assert (level.cat.ordered, list(level.cat.categories)) == (True, ["low", "mid", "high"])
    assert list(level[::50]) == ["high", "mid", "high"]
    for last_categories in (["mid", "low", "high"], ["mid", "high"]):
        write_category_files(["high"], ["low", "mid"], last_categories)
        assert_rejected(3, "ordered categories of 'level'", "output.keep")


def test_columns_present_in_one_file_are_null_elsewhere():
    write_files(
        *(
            make_table(*make_blobs(6, seed=i), **{f"own{i}": [{"a": [i]}, None] * 3 if i % 2 else [str(i)] * 6})
            for i in range(40)
        )
    )
    run_job()
    assert pq.read_table("in/part-7.parquet")["own7"] == read_output()["own7"][42:48]
    assert [read_output()[f"own{i}"].null_count for i in range(40)] == [234, 237] * 20


@pytest.mark.parametrize("where", ["true", "id % 7 > 0"])
def test_nested_strings_are_preserved_across_batches_and_row_groups(where, monkeypatch, each_decoder):
    monkeypatch.setattr(row_group_buffer, "ROW_GROUP_BYTES", 3000)
    monkeypatch.setattr("lda_stage.parquet.batch_size.BATCH_BYTES", 2000)
    strings = [None if i % 5 == 1 else f"{'kept' if i % 7 else 'secret'} {i % 11}" for i in range(150)]
    nested_columns = {
        "s": [string and {"a": string, "b": {"c": [string, None]}} for string in strings],
        "l": pa.array(
            [string and [[string]] * (i % 3) for i, string in enumerate(strings)],
            pa.large_list(pa.list_(pa.large_string())),
        ),
        "m": pa.array(
            [string and [(string, {"v": string})] for string in strings],
            pa.map_(pa.string(), pa.struct({"v": pa.binary()})),
        ),
    }
    write_parquet(make_iris_table(**nested_columns)[:100], "in/a.parquet", row_group_size=40)
    write_parquet(make_iris_table(**nested_columns)[100:], "in/b.parquet", use_dictionary=False)
    run_job(input__where=where, output__compression="none", input__missing="skip")
    expected = make_iris_table(**nested_columns).filter(np.arange(150) % 7 > (-1 if where == "true" else 0))
    assert read_output().select(list(nested_columns)).to_pylist() == expected.select(list(nested_columns)).to_pylist()
    assert (b"secret" in next(Path().glob(OUTPUT_GLOB)).read_bytes()) == (where == "true")


def test_repeated_strings_stay_dictionary_encoded_after_plain_encoded_file():
    strings = pa.array([np.random.default_rng(i).bytes(5000).hex() for i in range(20)])
    write_parquet(make_table(*make_blobs(9), text=strings[:9]), "in/a.parquet", use_dictionary=False)
    write_parquet(make_table(*make_blobs(3000), text=strings.take(np.arange(3000) % 20)), "in/b.parquet")
    run_job()
    assert sum(part["bytes"] for part in read_manifest()["parts"]) < 400_000
    assert read_output()["text"][9:].combine_chunks() == strings.take(np.arange(3000) % 20)


def test_struct_with_interval_can_widen_and_gain_fields():
    write_with_duckdb("{'wait': to_days(1), 'n': 1::INT} AS c", "a", make_iris_table()[:70])
    write_with_duckdb("{'wait': to_days(2), 'n': 1::BIGINT, 'more': to_days(3)} AS c", "b", make_iris_table()[70:])
    run_job()
    assert_duckdb_round_trip("c")


def test_strings_in_list_view_and_in_key_value_field_are_preserved():
    columns = {
        "view": pa.array([["a"], []] * 75, pa.list_view(pa.string())),
        "s": [{"key_value": dict.fromkeys("abc", "x")}] * 150,
    }
    write_parquet(make_iris_table(**columns))
    run_job()
    assert (
        read_output().select(list(columns)).to_pylist() == make_iris_table(**columns).select(list(columns)).to_pylist()
    )


def test_nested_polars_categoricals_round_trip():
    Path("in").mkdir()
    level = pl.Series("level", ["high", "low"] * 75, pl.Enum(["low", "high"]))
    tags = pl.Series([["a", "b"]] * 150, dtype=pl.List(pl.Categorical))
    frame = pl.from_arrow(make_iris_table()).with_columns(tags=tags, s=pl.struct(level))
    frame.write_parquet("in/a.parquet")
    run_job()
    assert pl.read_parquet(OUTPUT_GLOB).select("tags", "s").equals(frame.select("tags", "s"))


@pytest.mark.parametrize("second_dtype", ["int64", "Int32"])
def test_integer_column_nullable_in_one_file_is_not_rounded_by_pandas(second_dtype):
    frame = make_iris_table().to_pandas()
    frames = (
        frame[:70].assign(n=pd.array([2**60 + 1, None] * 35, "Int64")),
        frame[70:].assign(n=pd.array([1] * 80, second_dtype)),
    )
    write_files(*map(pa.Table.from_pandas, frames))
    run_job()
    assert pd.read_parquet("out/current/data")["n"][:2].tolist() == [2**60 + 1, pd.NA]


def test_pandas_time_zone_and_geoparquet_covering_are_preserved():
    column_metadata = {
        "pandas_type": "datetimetz",
        "numpy_type": "datetime64[us]",
        "metadata": {"timezone": "Europe/Berlin"},
    }
    pandas_metadata = {"index_columns": [], "columns": [{"name": "at", "field_name": "at", **column_metadata}]}
    geometry = {"encoding": "WKB", "covering": {"bbox": {"xmin": ["box", "xmin"]}}}
    schema_metadata = {"pandas": json.dumps(pandas_metadata), "geo": json.dumps({"columns": {"g": geometry}})}
    rows = make_iris_table(at=pa.array([0] * 150, pa.timestamp("us", "UTC")), g=[b""] * 150, box=[{"xmin": 0.0}] * 150)
    write_parquet(rows.replace_schema_metadata(schema_metadata))
    for kept_columns in (["at", "g", "box"], ["at", "g"]):
        run_job(output__keep=kept_columns)
        assert str(read_output().to_pandas()["at"].dt.tz) == "Europe/Berlin"
        assert ("covering" in json.loads(read_output().schema.metadata[b"geo"])["columns"]["g"]) == (
            "box" in kept_columns
        )
