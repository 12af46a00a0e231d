"""Test how predicates and the holdout select the rows that are fitted and written."""

import datetime as dt
import hashlib
import shutil
import subprocess
from pathlib import Path
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import lda_stage
from lda_stage.features.hashing import hash_ids, is_below_fraction
from tests.helpers import (
    CLI_COMMAND,
    assert_rejected,
    compute_reference_scores,
    load_dataset,
    make_config,
    make_iris_table,
    read_manifest,
    read_output,
    read_scores,
    replace_column,
    run_job,
    write_config,
    write_day,
    write_parquet,
)

DAYS = [dt.date(2026, 11, 30), dt.date(2026, 12, 1), dt.date(2026, 12, 2)] * 50
TIMES = [dt.datetime.combine(day, dt.time(3)) for day in DAYS]


@pytest.mark.parametrize(
    "predicate",
    [
        "day >= '2026-12-01'",
        "'2026-12-01' <= day",
        "day >= DATE '2026-12-01'",
        "day BETWEEN '2026-12-01' AND '2026-12-31' and id >= 0",
        "not (day < '2026-12-01')",
        "(day >= '2026-12-01' or id < 0);",
    ],
)
@pytest.mark.parametrize("representation", ["key", "text", "date", "timestamp", "Asia/Tokyo", "-05:00"])
def test_quoted_date_compares_with_any_date_representation(predicate, representation):
    if representation == "key":
        for i in range(3):
            write_parquet(make_iris_table().take(list(range(i, 150, 3))), f"in/day={DAYS[i]}/part.parquet")
    else:
        days = {"text": list(map(str, DAYS)), "date": DAYS, "timestamp": TIMES}.get(representation)
        write_parquet(make_iris_table(day=days or pa.compute.assume_timezone(pa.array(TIMES), representation)))
    run_job(input__where=predicate)
    assert sorted(read_output()["id"].to_pylist()) == [i for i in range(150) if i % 3]


@pytest.mark.parametrize(
    ("predicate", "is_expected"),
    [
        ("tag in ('a', 'it''s and select')", lambda i: i % 3 < 2),
        ("tag <> 'a'", lambda i: i % 3 == 1),
        ("tag is null or id < 60 and id % 2 = 0", lambda i: i % 3 == 2 or (i < 60 and i % 2 == 0)),
        ("upper(tag) like 'A%' and id != '3'", lambda i: i % 3 == 0 and i != 3),
        ("case when id < 9 and id > 2 then false else true end", lambda i: not 2 < i < 9),
        ("extract(day from date) = 1 and cast(id as double) / 2 > 1", lambda i: i % 3 == 1 and i > 2),
        ("date not in ('2026-12-01') and id not between 5 and 9", lambda i: i % 3 != 1 and not 5 <= i <= 9),
        ("date > '2026-12-01T08:00:00+09:00'", lambda i: i % 3 > 0),
        ("1 = 1", lambda i: True),
    ],
)
def test_row_predicates_select_expected_rows(predicate, is_expected):
    write_parquet(make_iris_table(tag=pa.array(["a", "it's and select", None] * 50).dictionary_encode(), date=DAYS))
    run_job(input__where=predicate)
    assert read_output()["id"].to_pylist() == list(filter(is_expected, range(150)))


@pytest.mark.parametrize(
    "predicate",
    [
        "x0 > avg(x0)",
        "x0 > MAX (x0) - 1",
        "day < now()",
        "day < current_date",
        "random() < 0.5",
        "id in (select id from read_parquet('in/part.parquet'))",
        "id in (from read_parquet('in/part.parquet'))",
        "abs(x0) over (partition by label) > 1",
        "day >= 2026-12-01",
        "id > 1 -- or more",
        "(id > 1",
        "id > 1 and",
        "tag = 'open",
        "(" * 999 + "id > 1" + ")" * 999,
        "id" + " + 1" * 5000 + " > 1",
        "id + 1",
        "id and x0 > 1",
        "id = 1 x0",
        "day = 'soon'",
        "id = 'one'",
    ],
    ids=lambda predicate: predicate[:30],
)
def test_invalid_predicates_are_rejected(predicate):
    write_parquet(make_iris_table(day=DAYS))
    assert_rejected(2, "fit.where", fit__where=predicate)


@pytest.mark.parametrize("predicate", ["day > 1", "day > 1 and x0 < 99", "(day = 2 and x0 < 99) or day = '3'"])
def test_pruned_partitions_are_not_opened(predicate):
    for day in (1, 2, 3):
        write_day(day)
    Path("in/day=1/part.parquet").write_text("not Parquet")
    assert run_job(input__where=predicate).rows["written"] == 240
    assert read_manifest()["input"]["partitions"] == 2


def test_date_partition_key_is_compared_as_date():
    for i, day in enumerate(["2026-9-30", "2026-10-01", "2026-10-02"]):
        write_parquet(make_iris_table().take(list(range(i, 150, 3))), f"in/day={day}/part.parquet")
    for predicate in ("day >= '2026-10-01T00:00:00'", "WHERE day > '2026-09-30'", "day like '2026-10%'"):
        assert run_job(input__where=predicate).rows["written"] == 100
    assert_rejected(2, "'01/10/2026' is not a date", input__where="day >= '01/10/2026'")


def test_empty_holdout_logs_warning_and_holdout_by_label_is_rejected(caplog):
    write_day(1)
    run_job(fit__holdout={"share": 0.01, "by": "day"})
    assert "No labelled rows are held out" in caplog.text
    assert_rejected(2, "is the label", fit__holdout={"share": 0.2, "by": "label"})


def test_predicates_that_select_no_rows_are_rejected():
    write_day(1)
    for key in ("input__where", "fit__where"):
        for predicate in ("day > 1", "x0 > 99"):
            assert_rejected(3, "No rows", **{key: predicate})


def test_rows_excluded_by_fit_where_are_written_and_evaluated():
    x, y = load_dataset()
    is_training = np.arange(150) % 3 > 0
    write_parquet(make_iris_table().filter(is_training), "in/split=train/part.parquet")
    write_parquet(make_iris_table().filter(~is_training), "in/split=test/part.parquet")
    result = run_job(fit__where="split = 'train'")
    assert_allclose(read_scores()[is_training], compute_reference_scores(x[is_training], y[is_training]), atol=1e-9)
    is_correct = lda_stage.load("out").predict(x) == y
    assert result.accuracy == pytest.approx(
        {"fitted": is_correct[is_training].mean(), "held_out": is_correct[~is_training].mean()}
    )


def test_held_out_class_unknown_to_model_counts_as_misclassified():
    write_parquet(make_iris_table())
    assert run_job(fit__where="id < 100").accuracy == {"fitted": 1.0, "held_out": 0.0}


def test_holdout_assigns_all_rows_of_one_id_to_one_split():
    x, y = load_dataset()
    write_parquet(make_iris_table(user=[f"user-{i // 3}" for i in range(150)]))
    holdout = {"share": 0.3, "by": "user"}
    result = run_job(fit__holdout=holdout)
    is_held_out = read_output()["held_out"].to_numpy()
    assert (is_held_out.reshape(50, 3) == is_held_out[::3, None]).all()
    assert result.rows["held_out"] == is_held_out.sum() > 0
    assert_allclose(read_scores()[~is_held_out], compute_reference_scores(x[~is_held_out], y[~is_held_out]), atol=1e-9)
    config_with_check = make_config(fit__holdout=holdout, checks__min_accuracy=0.5, output__path="other")
    assert lda_stage.fit(config_with_check).accuracy == result.accuracy


def compute_reference_hash(value):
    """Return the documented holdout hash of one integer or string `value`."""
    if isinstance(value, str):
        octets = value.encode()
        value = len(value.encode())
        for octet in octets:
            value = (value * 0x100000001B3 + octet) % 2**64
    state = (value + 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def test_holdout_hash_matches_reference_implementation():
    assert compute_reference_hash(0) == 0xE220A8397B1DCDAF  # SplitMix64's first output
    integers = list(range(-5000, 5000))
    strings = ["", "é", *(hashlib.md5(str(i).encode()).hexdigest()[: 8 + i % 20] for i in integers)]
    for values, data_types in [
        (integers, [pa.int16(), pa.int64(), pa.float64()]),
        (strings, [pa.string(), pa.large_binary()]),
    ]:
        expected = [compute_reference_hash(value) < 0.2 * 2**64 for value in values]
        assert np.mean(expected) == pytest.approx(0.2, abs=0.015)
        for data_type in data_types:
            column = pa.array([values[0], *values, None]).cast(data_type)[1:]
            unified_type = (
                pa.binary() if values is strings else pa.float64() if data_type == pa.float64() else pa.int64()
            )
            assert is_below_fraction(hash_ids(column, unified_type), 0.2).tolist() == [*expected, False]
            assert is_below_fraction(hash_ids(column.dictionary_encode(), unified_type), 0.2).tolist() == [
                *expected,
                False,
            ]


def test_predicates_are_independent_of_storage_type():
    rows = make_iris_table(n=(np.arange(150) % 5).astype("uint8"), p=np.array([0.1, np.nan, 0.5] * 50, "float32"))
    write_parquet(rows[:75], "in/a.parquet")
    write_parquet(rows[75:].drop_columns("p").append_column("p", [[0.1, np.nan, 0.5] * 25]), "in/b.parquet")
    for predicate, n_rows in [("n - 3 < 0", 90), ("n * 100 > 250", 60), ("p <= 0.1", 50), ("p > 0.2", 50)]:
        assert run_job(input__where=predicate).rows["written"] == n_rows


def test_predicate_handles_max_zoned_timestamp_and_string_view_lists():
    until = pa.array(TIMES, pa.timestamp("us", "America/New_York"))
    write_parquet(make_iris_table(until=until, tags=pa.array([["a"]] * 150, pa.list_(pa.string_view()))))
    run_job(input__where="until < '9999-12-31 23:59:59' and id > 0")
    assert read_output()["tags"].to_pylist() == [["a"]] * 149


def test_holdout_is_stable_when_partition_key_becomes_string():
    holdout_masks = []
    for days in (range(10), ["web"]):
        for day in days:
            write_parquet(make_iris_table(), f"in/day={day}/part.parquet")
        run_job(fit__holdout={"share": 0.4, "by": "day"})
        holdout_masks.append(read_output()["held_out"].to_pylist()[:1500:150])
    assert holdout_masks[0] == holdout_masks[1] == [compute_reference_hash(day) < 0.4 * 2**64 for day in range(10)]


def test_holdout_accepts_uuid_ids():
    write_parquet(make_iris_table(user=pa.array([bytes([i, 255] * 8) for i in range(150)], pa.uuid())))
    assert 30 < run_job(fit__holdout={"share": 0.4, "by": "user"}).rows["held_out"] < 90


@pytest.mark.parametrize(
    ("predicate", "n_rows"),
    [("u = '{}'", 50), ("u != '{}'", 100), ("u IN ('{}')", 50), ("u > '{}'", 50), ("CAST(u AS TEXT) LIKE '%-%ab'", 50)],
)
def test_uuid_column_compares_with_string_literal(predicate, n_rows):
    write_parquet(make_iris_table(u=pa.array([UUID(int=0xAA + i % 3).bytes for i in range(150)], pa.uuid())))
    assert run_job(input__where=predicate.format(str(UUID(int=0xAB)).upper())).rows["read"] == n_rows
    assert_rejected(2, "UUID", input__where="u = 'nobody'")


ROW_INDICES = np.arange(150)


def write_partitions(key, partition_values):
    for i, partition_value in enumerate(partition_values):
        write_parquet(
            make_iris_table().filter(ROW_INDICES % len(partition_values) == i),
            f"in/{key}={partition_value}/part.parquet",
        )


def select_ids(predicate):
    run_job(input__where=predicate)
    return sorted(read_output()["id"].to_pylist())


@pytest.mark.parametrize(
    ("partition_values", "predicate", "expected_partitions"),
    [
        ([f"2026-12-0{day} 00%3A00%3A00" for day in (1, 2, 3)], "k <= '2026-12-02'", [0, 1]),
        (["02", "06", "11"], "k <= '6'", [0, 1]),
        (["02", "06", "11"], "k <= 6", [0, 1]),
        (["02", "06", "11"], "k = '06'", [1]),
        (["02", "06", "11"], "k LIKE '0%' AND '2026' || k != '202602'", [1]),
        (["02", "06", "11"], "k IN ('11', 'web')", [2]),
        (["1.1", "1.10", "2"], "k = '1.10'", [1]),
        (["0.5", "NaN", "10.5"], "k > 2 OR k IS NULL", [1, 2]),
    ],
)
def test_partition_key_is_compared_by_inferred_type(partition_values, predicate, expected_partitions):
    write_partitions("k", partition_values)
    assert select_ids(predicate) == [i for i in range(150) if i % 3 in expected_partitions]


@pytest.mark.parametrize(
    "predicate",
    [
        "clicks / views > 0.5",
        "views > 0 AND clicks * 1.0 / views > 0.5",
        "sqrt(clicks - 1) > 0",
        "ln(clicks - 1) > 0",
        "log(clicks) > 0.4",
        "u - v < 0",
        "CAST(berlin AS DATE) = '2026-12-01'",
        "date(india) = '2026-12-01' AND NOT (berlin > '2026-12-02' OR india > '2026-12-02')",
        "fine > '2026-12-01' AND fine < '9999-12-31'",
        "date(text, '%d/%m/%Y') = '2026-12-01'",
        f"long = {10**50}.5",
        "(" * 50 + '"order" < 1' + ")" * 50,
        "order <=> 0",
    ],
    ids=lambda predicate: predicate[:30],
)
def test_edge_case_predicates_select_first_50_rows(predicate):
    local_times = pa.array([dt.datetime(2026, 12, 1 + i // 50, 0, 30) for i in range(150)])
    midnight = np.datetime64("2026-12-01", "ns")
    columns = {
        "clicks": np.where(ROW_INDICES < 50, 3, 0),
        "views": np.where(ROW_INDICES < 100, 4, 0),
        "u": ROW_INDICES.astype("u8"),
        "v": np.full(150, 50, "u8"),
        "berlin": pa.compute.assume_timezone(local_times, "Europe/Berlin"),
        "india": pa.compute.assume_timezone(local_times, "+05:30"),
        "fine": midnight + (ROW_INDICES < 50).astype("m8[ns]"),
        "text": [f"0{1 + i // 50}/12/2026" for i in range(150)],
        "long": pa.array([f"{10**50 + i // 50}.5" for i in range(150)]).cast(pa.decimal256(60, 2)),
        "order": ROW_INDICES // 50,
    }
    write_parquet(replace_column(make_iris_table(**columns), "label", ROW_INDICES % 3))
    assert select_ids(predicate) == list(range(50))


@pytest.mark.parametrize("predicate", ["day <= 20261201", "at > 1796083200", "tag = 1"])
def test_comparison_of_incompatible_types_is_rejected(predicate):
    write_parquet(make_iris_table(day=DAYS, at=TIMES, tag=["1"] * 150))
    assert_rejected(2, "Use operands of compatible types", input__where=predicate)


def test_failed_cast_suggests_try_cast():
    write_parquet(make_iris_table(day=["2026-12-01"] * 149 + ["soon"]))
    assert_rejected(3, "part.parquet", "soon", "TRY_CAST", input__where="CAST(day AS DATE) = '2026-12-01'")
    assert select_ids("TRY_CAST(day AS DATE) = '2026-12-01'") == list(range(149))


def test_label_partition_values_in_different_formats_are_unified():
    x, y = load_dataset()
    for class_index in range(3):
        for day, suffix in enumerate(["", ".0"]):
            write_parquet(
                make_iris_table().filter((y == class_index) & (day == ROW_INDICES % 2)).drop_columns("label"),
                f"in/d={day}/label={class_index}{suffix}/a.pq",
            )
    write_parquet(
        replace_column(make_iris_table()[:2], "id", [150, 151]).drop_columns("label"), "in/d=0/label=NULL/a.pq"
    )
    assert run_job().rows["unlabelled"] == 2
    assert_allclose(read_scores()[:150], compute_reference_scores(x, y), atol=1e-9)


def test_in_list_literals_are_cast_to_column_type():
    write_parquet(make_iris_table(long=pa.array([f"{10**50 + i}" for i in range(150)]).cast(pa.decimal256(60, 2))))
    even_ids = range(0, 150, 2)
    assert select_ids(f"id IN {tuple(map(str, even_ids))}") == list(even_ids)
    assert select_ids(f"long IN {tuple(10**50 + i for i in even_ids)}") == list(even_ids)


def test_cache_is_invalidated_when_partition_value_stops_being_null():
    write_partitions("label", ["2026-12-01", "2026-12-02", "None"])
    for part in Path("in").rglob("*.parquet"):
        write_parquet(pq.ParquetFile(part).read().drop_columns("label"), part)
    assert run_job().rows["fitted"] == 100
    write_parquet(make_iris_table().drop_columns("label"), "in/label=web/part.parquet")
    assert run_job().rows["fitted"] == 300


def test_time_zones_work_without_system_zoneinfo():
    """Simulate a minimal container with a mount namespace in which /usr/share/zoneinfo is empty."""
    unshare_command = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none /usr/share/zoneinfo && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*unshare_command, "true"], capture_output=True).returncode:
        pytest.skip("requires a mount namespace")
    days = pa.array([dt.datetime(2026, 11, 30, 23, 30) + dt.timedelta(i // 50) for i in range(150)])
    days = days.cast(pa.timestamp("us", "Europe/Berlin"))
    write_parquet(replace_column(make_iris_table(at=days), "label", days))
    where = """CAST("at" AS DATE) <= '2026-12-02' AND "at" >= '2026-12-01'"""
    config_path = write_config(input__where=where, output__report=True, output__predict=True)
    process = subprocess.run([*unshare_command, *CLI_COMMAND, "run", config_path], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert read_output()["id"].to_pylist() == list(range(100))
