import datetime
import decimal
import logging
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lda_stage
from lda_stage.cli.main import main
from lda_stage.features import batches, frequency_sketch
from lda_stage.fisher import accumulator
from lda_stage.steps import accumulate
from tests.features.business import MIXED_SETTINGS, compute_sklearn_scores, encode_reference_matrix, make_business_table
from tests.helpers import (
    assert_equal_up_to_sign,
    assert_rejected,
    fit_model,
    make_config,
    make_table,
    read_manifest,
    read_output,
    read_scores,
    replace_column,
    run_job,
    write_files,
    write_parquet,
)


def write_days(*tables):
    for day, rows in enumerate(tables):
        write_parquet(rows, f"in/day={day}/part.parquet")


def load_indicator_names(column_name="city"):
    return [feature for feature in lda_stage.load("out").features if feature.startswith(f"{column_name}=")]


def test_categorical_scores_match_sklearn_without_warnings(caplog):
    rows = make_business_table()
    write_parquet(rows)
    run_job(**MIXED_SETTINGS)
    assert_equal_up_to_sign(read_scores(), compute_sklearn_scores(rows), 1e-9)
    assert load_indicator_names() == [*(f"city=c{i}" for i in range(6)), "city=(null)"]
    assert load_indicator_names("plan") == ["plan=8", "plan=9", "plan=10", "plan=11"]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert read_output().column_names == ["id", "label", "ld1", "ld2"]


@settings(max_examples=15)
@given(st.lists(st.integers(1, 399), max_size=5), st.sampled_from(["id", "city", "x0", "label"]), st.integers(3, 14))
def test_scores_are_independent_of_partitions_and_block_size(
    tmp_path_factory, split_points, sort_column, max_categories
):
    rows = make_business_table(400, n_cities=12)
    boundaries = sorted({0, *split_points, 400})
    sorted_rows = rows.sort_by(sort_column)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("split"))
        patch.setattr(batches, "get_block_row_count", lambda n_features: 37)
        patch.setattr(batches, "BATCH_VALUE_COUNT", 500)
        patch.setattr(accumulate, "MAX_INFREQUENT_INDICATORS", 5)
        write_days(*(sorted_rows[start:stop] for start, stop in pairwise(boundaries)))
        run_job(**MIXED_SETTINGS, input__max_categories=max_categories)
        assert_equal_up_to_sign(read_scores(), compute_sklearn_scores(rows, max_categories=max_categories), 1e-9)
        assert len(load_indicator_names()) == min(max_categories, 13)


@pytest.mark.parametrize(
    "options",
    [
        {"fit__shrinkage": 0.3},
        {"fit__shrinkage": "auto", "fit__priors": "equal"},
        {"fit__pooling": "equal", "input__weight": "w"},
        {"fit__scaling": "unit_standardized", "input__weight": "w"},
    ],
)
def test_fit_options_match_manual_one_hot_encoding(options):
    rows = make_business_table(missing_fraction=0)
    weights = np.random.default_rng(1).integers(0, 4, 600) / 2
    write_parquet(make_table(encode_reference_matrix(rows), rows["label"], w=weights), "encoded/part.parquet")
    run_job(**options, input__path="encoded", output__path="expected")
    rows = rows.append_column("w", [weights])
    write_days(rows[:200], rows[200:])
    run_job(**options, input__categorical=["city", "plan"])
    np.testing.assert_allclose(read_scores(), read_scores("expected/current"), atol=1e-9)


def test_fit_with_only_categorical_features_matches_sklearn():
    rows = make_business_table()
    write_parquet(rows)
    run_job(input__features=None, input__categorical=["c*", "plan"], output__report=True)
    assert_equal_up_to_sign(read_scores(), compute_sklearn_scores(rows, numeric=()), 1e-9)
    np.testing.assert_allclose(lda_stage.load("out").transform(rows), read_scores(), atol=1e-12)


def test_new_category_reads_only_its_partition_and_passes_drift_check(caplog):
    days = [make_business_table(500, seed=day, first_id=500 * day, missing_fraction=0) for day in range(4)]
    days[3] = replace_column(days[3], "city", ["new"] * 5 + days[3]["city"].to_pylist()[5:])
    incremental_settings = MIXED_SETTINGS | {"fit__align": True, "checks__max_drift": 0.05}
    write_days(*days[:3])
    run_job(**MIXED_SETTINGS)
    write_parquet(days[3], "in/day=3/part.parquet")
    assert lda_stage.plan(make_config(**incremental_settings)).cached_tasks == 3
    caplog.clear()
    cached_result = run_job(**incremental_settings)
    assert read_manifest()["tasks"]["accumulated"] == 1
    assert "city=new" in load_indicator_names()
    assert "differ" not in caplog.text and "skipped" not in caplog.text
    model = lda_stage.load("out")
    reference_model = lda_stage.load("out", model_id=read_manifest()["reference"]["model_id"])
    scores = model.transform(pa.concat_tables(days))
    reference_scores = reference_model.transform(pa.concat_tables(days))
    covariance = ((scores - scores.mean(0)) * (reference_scores - reference_scores.mean(0))).mean(0)
    concordance = 2 * covariance / (scores.var(0) + reference_scores.var(0) + (scores - reference_scores).mean(0) ** 2)
    assert read_manifest()["reference"]["drift"] == pytest.approx(1 - concordance.min(), abs=1e-9)
    assert model.settings["align"]
    assert (
        cached_result.model_id
        != run_job(**MIXED_SETTINGS).model_id
        == run_job(**MIXED_SETTINGS, output__path="uncached").model_id
    )


def test_reused_model_scores_new_category_as_unseen():
    days = [make_business_table(500, seed=day, first_id=500 * day) for day in range(2)]
    write_days(days[0])
    first_result = run_job(**MIXED_SETTINGS, fit__keep_within=0.2)
    write_parquet(
        replace_column(days[1], "city", ["new"] * 5 + days[1]["city"].to_pylist()[5:]), "in/day=1/part.parquet"
    )
    assert run_job(**MIXED_SETTINGS, fit__keep_within=0.2).model_id == first_result.model_id
    assert read_manifest()["tasks"] == {"total": 2, "accumulated": 1, "transformed": 1}
    assert read_manifest()["unseen"] == {"city": 5}


def test_category_that_becomes_frequent_reuses_cached_partitions():
    days = [make_business_table(300, seed=day, n_cities=40, first_id=300 * day) for day in range(2)]
    days[1] = replace_column(days[1], "city", ["c39"] * 100 + days[1]["city"].to_pylist()[100:])
    write_days(days[0])
    run_job(**MIXED_SETTINGS, input__max_categories=5)
    assert "city=c39" not in load_indicator_names()
    write_parquet(days[1], "in/day=1/part.parquet")
    run_job(**MIXED_SETTINGS, input__max_categories=5)
    assert {"city=c39", "city=(other)"} < {*load_indicator_names()}
    assert read_manifest()["tasks"]["accumulated"] == 1
    assert_equal_up_to_sign(read_scores(), compute_sklearn_scores(pa.concat_tables(days), max_categories=5), 1e-9)


@pytest.mark.parametrize("max_categories", [4, 100])
def test_unseen_category_is_scored_as_infrequent_or_as_mean(max_categories):
    rows = make_business_table()
    new_rows = replace_column(make_business_table(50, seed=1), "city", ["Atlantis"] * 50)
    write_days(rows, replace_column(new_rows, "id", np.arange(600, 650)))
    run_job(**MIXED_SETTINGS, input__max_categories=max_categories, fit__where="day = 0")
    model = lda_stage.load("out")
    matrix = encode_reference_matrix(rows, new_rows, max_categories=max_categories)
    is_city_indicator = [name.startswith("city=") for name in model.features]
    if max_categories == 100:
        matrix[:, is_city_indicator] = encode_reference_matrix(rows)[:, is_city_indicator].mean(axis=0)
        assert read_manifest()["unseen"] == {"city": 50}
    assert "city=Atlantis" not in model.features
    for actual in (read_scores()[600:], model.transform(new_rows)):
        np.testing.assert_allclose(actual, (matrix - model.center) @ model.projection, atol=1e-9)


@pytest.mark.parametrize("n_days", [1, 7])
@pytest.mark.parametrize("max_exact_values", [50_000, 200])
def test_id_column_is_limited_to_max_categories(monkeypatch, n_days, max_exact_values):
    monkeypatch.setattr(frequency_sketch, "MAX_EXACT_VALUES", max_exact_values)
    monkeypatch.setattr(frequency_sketch, "_MIN_WEIGHT_FRACTION", 0.01)
    indicator_counts = []
    original_function = accumulator.IndicatorSums
    monkeypatch.setattr(
        accumulator,
        "IndicatorSums",
        lambda column_count, *args: indicator_counts.append(column_count) or original_function(column_count, *args),
    )
    users = [f"guest{i % 3}" if i % 10 == 0 else f"u{i}" for i in range(2100)]
    rows = make_business_table(2100).append_column("user", [users])
    write_days(*(rows[start : start + 2100 // n_days] for start in range(0, 2100, 2100 // n_days)))
    run_job(input__categorical=["user", "city"], input__missing="mean", input__max_categories=10)
    assert max(indicator_counts) < 520
    if max_exact_values == 200:
        assert load_indicator_names("user") == ["user=guest0", "user=guest1", "user=guest2", "user=(other)"]
        rows = replace_column(rows, "user", [user if user[0] == "g" else "u" for user in users])
    assert_equal_up_to_sign(
        read_scores(), compute_sklearn_scores(rows, categorical_columns=("user", "city"), max_categories=10), 1e-8
    )


def test_column_of_unique_ids_is_dropped_with_warning(monkeypatch, caplog):
    monkeypatch.setattr(frequency_sketch, "MAX_EXACT_VALUES", 100)
    monkeypatch.setattr(frequency_sketch, "_MIN_WEIGHT_FRACTION", 0.05)
    rows = make_business_table()
    write_parquet(rows)
    run_job(input__categorical="id", input__missing="mean", output__keep="id")
    assert "Dropped 'id=(other)'" in caplog.text
    assert_equal_up_to_sign(read_scores(), compute_sklearn_scores(rows, categorical_columns=()), 1e-9)


def test_categories_match_across_storage_types():
    rows = make_business_table()
    parts = [rows[start : start + 150] for start in range(0, 600, 150)]
    city_types = [pa.large_string(), pa.binary(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())]
    plan_types = [pa.uint8(), pa.float64(), pa.decimal128(21, 2), pa.int32()]
    write_files(
        *(
            replace_column(
                replace_column(part, "city", part["city"].cast(city_type)), "plan", part["plan"].cast(plan_type)
            )
            for part, city_type, plan_type in zip(parts, city_types, plan_types, strict=True)
        )
    )
    run_job(**MIXED_SETTINGS)
    assert_equal_up_to_sign(read_scores(), compute_sklearn_scores(rows), 1e-9)


def test_all_null_categorical_column_in_one_file_is_null_category():
    rows = replace_column(make_business_table(), "city", make_business_table()["city"].to_pylist()[:400] + [None] * 200)
    write_files(
        rows[:400],
        replace_column(rows[400:500], "city", [None] * 100),
        replace_column(rows[500:], "city", [np.nan] * 100),
    )
    run_job(**MIXED_SETTINGS)
    assert_equal_up_to_sign(read_scores(), compute_sklearn_scores(rows), 1e-9)


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ([True, False, None], ["false", "true", "(null)"]),
        ([datetime.date(2026, 1, day) for day in (1, 2)], ["2026-01-01", "2026-01-02"]),
        ([10.0, -2.0, np.nan, None], ["-2", "10", "(null)"]),
        (["(other)", "", "(null)", None, '"é'], ["", '"\\"é"', '"(null)"', '"(other)"', "(null)"]),
    ],
)
def test_indicator_names_format_category_values(values, names):
    column = [values[i] for i in np.random.default_rng(0).integers(0, len(values), 600)]
    model = fit_model(replace_column(make_business_table(), "city", column), **MIXED_SETTINGS)
    assert load_indicator_names() == [f"city={name}" for name in names]
    assert len(set(model.features)) == len(model.features)


@pytest.mark.parametrize(
    ("partition_values", "names"),
    [
        (["EU", "US", "__HIVE_DEFAULT_PARTITION__"], ["EU", "US", "(null)"]),
        (["01", "02", "10"], ["1", "2", "10"]),
        (["True", "False", "NULL"], ["false", "true", "(null)"]),
        (["1", "2", "2.5"], ["1", "2", "2.5"]),
        (["nan", "1.0", "2.0"], ["1", "2", "(null)"]),
        (["None", "a", "b"], ["None", "a", "b"]),
    ],
)
def test_partition_key_is_usable_as_categorical_feature(partition_values, names):
    rows = make_business_table()
    for index, partition_value in enumerate(partition_values):
        write_parquet(rows[200 * index : 200 * index + 200], f"in/region={partition_value}/part.parquet")
    run_job(input__categorical="region", input__missing="mean")
    assert load_indicator_names("region") == [f"region={name}" for name in names]
    rows_with_region = rows.append_column("region", [np.repeat(partition_values, 200)])
    assert_equal_up_to_sign(
        read_scores(), compute_sklearn_scores(rows_with_region, categorical_columns=["region"]), 1e-9
    )
    expected = read_scores()
    # Without the other partitions, the inferred type of the key can differ.
    lda_stage.transform(make_config(input__path=f"in/region={partition_values[0][0]}*"))
    np.testing.assert_allclose(read_scores()[:200], expected[:200], atol=1e-12)


def test_partition_key_type_change_preserves_cached_categories():
    rows = make_business_table()
    for index, partition_value in enumerate(["1", "2", "2.5", "beta"]):
        write_parquet(rows[150 * index :][:150], f"in/k={partition_value}/part.parquet")
        if index > 1:
            cached_result = run_job(input__categorical="k", input__missing="mean")
    assert (
        cached_result.model_id
        == run_job(input__categorical="k", input__missing="mean", output__path="uncached").model_id
    )


def test_frequency_ties_are_deterministic_with_fractional_weights():
    rows = replace_column(make_business_table(), "city", [f"v{i % 15:02}" for i in range(600)]).append_column(
        "w", [[0.1] * 600]
    )
    write_days(rows[:77], rows[77:301], rows[301:])
    run_job(**MIXED_SETTINGS, input__weight="w", input__max_categories=4)
    assert load_indicator_names() == ["city=v12", "city=v13", "city=v14", "city=(other)"]


def test_large_integer_categories_stay_distinct_or_are_rejected():
    codes = [decimal.Decimal(10**17 + i % 2) for i in range(600)]
    rows = replace_column(make_business_table(), "plan", pa.array(codes, pa.decimal128(22, 2)))
    model = fit_model(rows, **MIXED_SETTINGS)
    assert load_indicator_names("plan") == ["plan=100000000000000000", "plan=100000000000000001"]
    for column in ([1e17] * 600, [decimal.Decimal("0.5")] * 600):
        with pytest.raises(lda_stage.DataError, match="exactly represented integers"):
            model.transform(replace_column(rows, "plan", column))
    with pytest.raises(lda_stage.DataError, match="UTF8"):
        model.transform(replace_column(rows, "city", [b"\xff"] * 600))


def test_patterns_assign_integer_column_to_features_or_categorical():
    def resolve_categorical(features, categorical_columns):
        plan = lda_stage.plan(
            make_config(input__features=features, input__categorical=categorical_columns, input__exclude="id")
        )
        return plan.categorical

    write_parquet(make_business_table())
    assert resolve_categorical("*", "p*") == ["plan"]
    assert resolve_categorical("*", "*") == ["city"]
    assert resolve_categorical("x*", "*") == ["city", "plan"]
    assert resolve_categorical(["x*", "plan"], "[cp]*") == ["city"]


def test_categorical_errors_name_column_and_remedy():
    write_parquet(make_business_table(missing_fraction=0).append_column("tags", [[["a"]] * 600]))
    assert_rejected(3, "'city'", "input.categorical", input__features=["x0", "city"])
    assert_rejected(2, "'plan'", "both", input__features=["x0", "plan"], input__categorical="plan")
    assert_rejected(3, "'label'", "input.categorical", input__categorical="label")
    assert_rejected(3, "'tags'", "a category must be", input__categorical="tags")
    assert_rejected(3, "row 1", "'x0'", "integers", input__features="x1", input__categorical="x0")
    assert_rejected(3, "'ctiy'", "'city'", input__categorical="ctiy")
    assert_rejected(2, "at least 2", input__categorical="city", input__max_categories=1)
    write_parquet(replace_column(make_business_table(missing_fraction=0), "city", np.arange(600)), "in/second.parquet")
    assert_rejected(3, "'city'", "second.parquet", input__categorical="city")


@pytest.mark.parametrize("weight", [None, "x3"])
def test_infrequent_category_that_equals_label_is_rejected_as_leak(weight):
    rows = replace_column(make_business_table(missing_fraction=0), "x3", np.random.default_rng(0).random(600))
    names = [f"rare{i % 50}" if y == 2 else "ab"[i % 2] for i, y in enumerate(rows["label"].to_pylist())]
    rows = replace_column(rows, "city", names)
    write_days(rows[:333], rows[333:])
    assert_rejected(
        3, "'city=(other)'", "label leakage", input__categorical="city", input__max_categories=3, input__weight=weight
    )


@pytest.mark.parametrize("shrinkage", [0, 0.1])
def test_rare_category_that_equals_small_class_is_dropped(shrinkage, caplog):
    rows = make_business_table()
    rows = replace_column(rows, "city", ["heliport"] * 5 + rows["city"].to_pylist()[5:])
    model = fit_model(
        replace_column(rows, "label", [3] * 5 + rows["label"].to_pylist()[5:]),
        **MIXED_SETTINGS,
        fit__shrinkage=shrinkage,
    )
    assert "Dropped 'city=heliport'" in caplog.text
    assert model.projection[model.features.index("city=c0")].all() and model.eigenvalues[0] < 10


def test_transform_accepts_dates_and_partition_keys_from_pandas_and_polars():
    days = [datetime.date(2026, 1, 1 + i % 4) for i in range(600)]
    rows = replace_column(make_business_table(), "city", days)
    write_parquet(rows[:300], "in/k=true/month=01/part.parquet")
    write_parquet(rows[300:], "in/k=false/month=02/part.parquet")
    run_job(input__categorical=["city", "k", "month"], input__missing="mean")
    model = lda_stage.load("out")
    for frame in (pd.read_parquet("in"), pl.read_parquet("in").to_pandas()):
        np.testing.assert_allclose(model.transform(frame.sort_values("id")), read_scores(), atol=1e-12)
    with pytest.raises(lda_stage.DataError, match="must be dates"):
        model.transform(frame.assign(city=pd.Timestamp("2026-01-01 12:00")))


def test_collinear_near_constant_categorical_columns_log_warning(caplog):
    is_rare = np.arange(200_000) == 5
    rows = make_table(np.random.default_rng(0).normal(size=(200_000, 1)), np.arange(200_000) % 3, a=is_rare, b=~is_rare)
    assert fit_model(rows, input__categorical=["a", "b"]).diagnostics["rank"] == 2
    assert "can be computed from the others" in caplog.text


def test_categories_exceeding_memory_limit_are_rejected():
    rng = np.random.default_rng(0)
    write_parquet(
        make_business_table(missing_fraction=0).join(
            pa.table({"id": range(600)} | {f"k{j}": rng.integers(0, 90, 600) for j in range(60)}), "id"
        )
    )
    assert_rejected(2, "compute.memory", "categories", input__categorical="k*", compute__memory="1GiB")


def test_saved_model_matches_columns_by_name_in_any_table_type():
    rows = make_business_table()
    write_parquet(rows)
    run_job(**MIXED_SETTINGS)
    lda_stage.save(lda_stage.load("out"), "saved")
    model = lda_stage.load("saved")
    frame = rows.to_pandas()
    tables = [
        rows.select(rows.column_names[::-1]),
        pl.from_arrow(rows),
        pl.from_arrow(rows).cast({"city": pl.Categorical}),
        frame,
        frame.astype({"city": "category", "plan": float}),
        frame.astype({"city": object, "plan": "category"}),
        encode_reference_matrix(rows),
    ]
    for table in tables:
        np.testing.assert_allclose(model.transform(table), read_scores(), atol=1e-12)
    assert model.transform(frame[:0]).shape == (0, 2)
    single_row = pd.DataFrame([frame[frame["city"].isna()].iloc[0].to_dict()])
    np.testing.assert_allclose(model.transform(single_row), read_scores()[single_row["id"]], atol=1e-12)
    with pytest.raises(lda_stage.DataError, match=r"Row 1: the category 'plan' is 'gold'.*integers"):
        model.transform(frame.assign(plan="gold"))
    with pytest.raises(lda_stage.DataError, match="does not contain the feature 'city'"):
        model.transform(frame.drop(columns="city"))


def test_show_and_report_escape_category_values(capsys):
    rows = make_business_table()
    write_parquet(replace_column(rows, "city", pc.binary_join_element_wise("<b>[red]\x1b", rows["city"], "")))
    run_job(**MIXED_SETTINGS, input__max_categories=4, output__report=True)
    assert main(["show", "out"]) == 0
    stdout = capsys.readouterr().out
    html = Path("out/current/report.html").read_text()
    assert "city (3 and infrequent), plan (4)" in stdout and "dropped" not in stdout
    assert "city=<b>[red]" in stdout and "\x1b" not in stdout
    assert "city=&lt;b&gt;[red]" in html and "<b>[red]" not in html


def test_drift_error_names_category():
    rows = make_business_table()
    write_parquet(rows)
    run_job(**MIXED_SETTINGS)
    write_parquet(replace_column(rows, "plan", [11] * 600))
    assert_rejected(4, "'plan=8' (mean 0.225 to 0,", command=lda_stage.transform, checks__max_drift=0.001)
