"""`tune`: cross-validated accuracies, fold assignment, caching, memory and option validation."""

import json
import re
from pathlib import Path

import hypothesis
import numpy as np
import pyarrow as pa
import pytest
import yaml
from hypothesis import strategies as st

import lda_stage
from lda_stage.cli.main import main
from lda_stage.features import folds
from lda_stage.fisher.discriminant import Discriminant
from lda_stage.fisher.nested import evaluate_nested_predictions
from lda_stage.output.directory import MARKER_FILE
from lda_stage.sklearn import FisherLDA
from lda_stage.steps.accumulate import StatisticsPass
from lda_stage.tuning import cross_validation
from lda_stage.tuning.result import Setting, select_best_setting
from tests.features.business import MIXED_SETTINGS, make_business_table
from tests.helpers import (
    assert_rejected,
    make_blobs,
    make_config,
    make_iris_table,
    make_table,
    measure_peak_memory,
    read_output,
    replace_column,
    run_job,
    snapshot_files,
    write_config,
    write_files,
    write_parquet,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def run_tune(options=None, **settings):
    return lda_stage.tune(make_config(**settings), **(options or {}))


def assert_tune_rejected(exit_code, *substrings, options=None, **settings):
    assert_rejected(
        exit_code, *substrings, command=lambda config: lda_stage.tune(config, **(options or {})), **settings
    )


def make_overlapping_classes(n_rows=400, n_features=6, n_classes=5, seed=0):
    """Return features, labels and site indices. The classes overlap, so that settings differ in accuracy."""
    x, y = make_blobs(n_rows, n_features, n_classes, seed)
    generator = np.random.default_rng(seed)
    x = x + 2 * generator.normal(size=x.shape) @ generator.normal(size=(n_features, n_features)) / np.sqrt(n_features)
    return x, y, generator.choice(4, n_rows, p=[0.1, 0.2, 0.3, 0.4])


def compute_refit_accuracy(x, y, site, setting, weights=None, **parameters):
    weights = np.ones(len(y)) if weights is None else weights
    is_correct = np.zeros(len(y), bool)
    for is_in_fold in (site == site_index for site_index in np.unique(site)):
        n_components = min(setting.components, len(set(y[~is_in_fold])) - 1)
        estimator = FisherLDA(n_components, shrinkage=setting.shrinkage, **parameters).fit(
            x[~is_in_fold], y[~is_in_fold], weights[~is_in_fold]
        )
        is_correct[is_in_fold] = estimator.predict(x[is_in_fold]) == y[is_in_fold]
    return pytest.approx(np.average(is_correct, weights=weights), abs=1e-12)


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"priors": "equal", "pooling": "equal"},
        {"priors": {0: 0.4, 1: 0.3, 2: 0.1, 3: 0.1, 4: 0.1}, "scaling": "unit", "center": False},
        {"select": 4, "scaling": "unbiased"},
    ],
)
def test_accuracy_matches_refit_for_each_fold(parameters, one_task_per_row_group):
    x, y, site = make_overlapping_classes()
    weights = np.random.default_rng(1).uniform(0.5, 3, len(y)) if parameters else np.ones(len(y))
    write_parquet(make_table(x, y, site=site, w=weights), row_group_size=150)
    settings = {f"fit__{key}": value for key, value in parameters.items()}
    tuning_result = run_tune({"leave_out": "site", "shrinkage": [0, 0.4, "auto"]}, input__weight="w", **settings)
    assert [(point.shrinkage, point.components) for point in tuning_result.grid] == [
        (shrinkage, n_components) for shrinkage in (0, 0.4, "auto") for n_components in (1, 2, 3, 4)
    ]
    assert len({point.accuracy for point in tuning_result.grid}) > 8
    assert [point.accuracy for point in tuning_result.grid] == [
        compute_refit_accuracy(x, y, site, point, weights, **parameters) for point in tuning_result.grid
    ]
    assert tuning_result.baseline == pytest.approx(np.bincount(y, weights).max() / weights.sum())


def test_leave_out_treats_partition_key_and_nullable_column_equally():
    x, y, site = make_overlapping_classes()
    for site_index in range(4):
        write_parquet(
            make_table(x, y).filter(site == site_index),
            f"in/site={site_index or '__HIVE_DEFAULT_PARTITION__'}/part.parquet",
        )
    write_parquet(
        make_table(x, y, site=pa.array([f"s{site_index}" for site_index in site], mask=site == 0)), "flat/part.parquet"
    )
    by_key, by_column = (run_tune({"leave_out": "site"}, input__path=path) for path in ("in", "flat"))
    assert by_key.grid == by_column.grid
    assert (by_key.folds, by_key.best.accuracy) == (4, compute_refit_accuracy(x, y, site, by_key.best))


@pytest.mark.parametrize(
    "settings",
    [
        MIXED_SETTINGS,
        MIXED_SETTINGS | {"input__max_categories": 4},
        MIXED_SETTINGS | {"fit__select": 7},
        MIXED_SETTINGS | {"input__missing": "skip"},
    ],
)
def test_each_fold_has_separate_categories_and_fill_values(settings, one_task_per_row_group):
    rows = make_business_table(500)
    site = np.arange(500) % 3
    rows = replace_column(
        rows, "city", np.where((site == 1) & (np.arange(500) < 200), "only there", rows["city"].to_pylist())
    )
    noise = np.random.default_rng(0).normal(size=(4, 500)) * 4 + 3 * site
    for column_index, column_noise in enumerate(noise):
        rows = replace_column(rows, f"x{column_index}", rows[f"x{column_index}"].to_numpy() + column_noise)
    write_parquet(rows.append_column("site", pa.array(site)), row_group_size=170)
    for setting in run_tune({"leave_out": "site", "shrinkage": "0.2"}, **settings).grid:
        fold_settings = settings | {"fit__components": setting.components, "fit__shrinkage": setting.shrinkage}
        results = [run_job(**fold_settings, fit__where=f"site <> {site_index}") for site_index in range(3)]
        accuracies = [result.accuracy["held_out"] for result in results]
        row_counts = [result.rows["held_out"] for result in results]
        assert setting.accuracy == pytest.approx(np.average(accuracies, weights=row_counts), abs=1e-12)


def test_sorted_blocks_with_many_folds_return_same_result(monkeypatch):
    write_parquet(make_business_table(9000).append_column("w", pa.array(np.arange(9000) % 3)))
    settings = MIXED_SETTINGS | {"input__weight": "w"}
    sorted_blocks = []
    sort_blocks = folds._regroup_by_fold
    monkeypatch.setattr(
        folds, "_regroup_by_fold", lambda pending_blocks: sorted_blocks.append(1) or sort_blocks(pending_blocks)
    )
    expected = run_tune({"folds": 12, "shrinkage": 0}, **settings)
    monkeypatch.setattr(folds, "_MAX_UNBUFFERED_FOLDS", 12)
    assert (run_tune({"folds": 12, "shrinkage": 0, "force": True}, **settings), len(sorted_blocks)) == (expected, 1)


def test_fold_selects_categories_from_training_rows_at_high_cardinality():
    """Each site has different frequent values, so the top categories depend on which sites are included."""
    site = np.arange(3000) % 3
    y = np.random.default_rng(0).integers(2, size=3000)
    values = [
        f"once {i}" if i < 900 else f"{i % 3 * (i > 1500)} {y[i] ^ (i % 11 == 0)} {i // 3 % 2}" for i in range(3000)
    ]
    write_parquet(pa.table({"label": y, "site": site, "c": values}))
    settings = {"input__features": None, "input__categorical": "c", "input__max_categories": 7, "fit__shrinkage": 0.1}
    refit_accuracies = [
        run_job(**settings, fit__where=f"site <> {site_index}").accuracy["held_out"] for site_index in range(3)
    ]
    assert run_tune({"leave_out": "site", "shrinkage": 0.1}, **settings).best.accuracy == pytest.approx(
        np.mean(refit_accuracies)
    )


def test_unrepresentative_folds_produce_notes():
    x, y = make_blobs()
    write_parquet(
        make_table(x[:20].repeat(15, axis=0), y[:20].repeat(15), user=pa.array(range(300), mask=np.arange(300) > 60))
    )
    assert "Only 20 of the 300 rows are distinct" in run_tune({"shrinkage": 0.1}).notes[0]
    write_parquet(make_table(x, y, user=pa.array(range(300), mask=np.arange(300) >= 60)))
    tuning_result = run_tune({"folds": 90}, fit__holdout={"share": 1e-9, "by": "user"})
    assert re.search("of the 90 folds contain rows.*80% of the rows are equal in 'user'", " ".join(tuning_result.notes))


@pytest.mark.parametrize("holdout", [None, {"share": 0.2}, {"share": 0.2, "by": "id"}])
def test_folds_do_not_depend_on_file_split(holdout):
    rows = make_table(*make_overlapping_classes()[:2])
    write_parquet(rows, "whole/part.parquet")
    shuffled_rows = rows.take(np.random.default_rng(0).permutation(len(rows)))
    write_files(
        shuffled_rows[:3], shuffled_rows[3:250].select(rows.column_names[::-1]), shuffled_rows[250:], row_group_size=90
    )
    single_file, several_files = (run_tune(input__path=path, fit__holdout=holdout) for path in ("whole", "in"))
    assert (single_file.folds, single_file.grid) == (5, several_files.grid)


def test_held_out_rows_are_ignored():
    x, y, _ = make_overlapping_classes()
    write_parquet(make_table(x, y))
    settings = {"fit__holdout": {"share": 0.3, "by": "id"}, "fit__where": "id >= 50"}
    n_fitted = run_job(**settings).rows["fitted"]
    tuning_result = run_tune(**settings)
    write_parquet(make_table(np.where(read_output()["held_out"].to_numpy()[:, None], 99.0, x), y))
    assert (tuning_result.rows, tuning_result.classified, tuning_result) == (n_fitted, n_fitted, run_tune(**settings))


def test_rows_with_same_id_or_values_share_fold():
    """The rows are noise repeated ten times, so a duplicate in the training folds would inflate the accuracy."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(60, 40)).repeat(10, axis=0)
    y = (np.arange(60) % 2).repeat(10)
    write_parquet(make_table(x, y), "equal/part.parquet")
    write_parquet(make_table(x + 1e-3 * generator.normal(size=x.shape), y, user=np.arange(600) // 10))
    assert run_tune().highest.accuracy > 0.85
    assert run_tune(input__path="equal").highest.accuracy < 0.7
    by_user = run_tune(fit__holdout={"share": 0.01, "by": "user"})
    assert by_user.highest.accuracy < 0.7
    assert "No setting is clearly better" in str(by_user)


def test_class_in_single_fold_is_misclassified_and_named():
    x, y, site = make_overlapping_classes()
    site[y == 4] = 2
    write_parquet(make_table(x, y, site=site))
    tuning_result = run_tune({"leave_out": "site", "shrinkage": 0})
    assert [point.accuracy for point in tuning_result.grid] == [
        compute_refit_accuracy(x, y, site, point) for point in tuning_result.grid
    ]
    assert tuning_result.grid[-1].components == 4
    assert re.search(r"only one fold: 4\..*their\s80\srows", str(tuning_result), re.DOTALL)
    with_explicit_priors = run_tune({"leave_out": "site", "shrinkage": 0}, fit__priors=dict.fromkeys(range(5), 0.2))
    assert with_explicit_priors.grid == run_tune({"leave_out": "site", "shrinkage": 0}, fit__priors="equal").grid


def test_setting_that_cannot_be_fitted_is_marked_and_others_are_evaluated(capsys):
    write_parquet(make_table(*make_blobs(60, 80)))
    assert main(["tune", write_config(), "--json", "--shrinkage", "0,0.5", "--components", "1, 2,3"]) == 0
    tuning_result = json.loads(capsys.readouterr().out)
    assert [point["accuracy"] is not None for point in tuning_result["grid"]] == [False] * 3 + [True, True, False]
    assert "Too few rows" in tuning_result["grid"][0]["error"]
    assert "at most 2 components" in tuning_result["grid"][5]["error"]
    assert tuning_result["best"] in tuning_result["grid"]
    assert list(tuning_result["best"]) == ["shrinkage", "components", "accuracy", "standard_error", "score", "basis"]
    assert "Shrinkage 0 cannot be fitted. Without fold 1: Too few rows" in str(run_tune())
    assert_tune_rejected(3, "No setting can be fitted", "Too few rows", options={"shrinkage": 0})


def test_best_setting_has_fewest_components_within_one_standard_error():
    points = [(0, 1, 0.7, 0.2), (0, 2, 0.885, 0), (0.1, 2, 0.89, 0), (0.1, 3, 0.9, 0.02)]
    grid = [Setting(shrinkage, count, score=score, standard_error=error) for shrinkage, count, score, error in points]
    assert select_best_setting([Setting(0.5, 1, error="no"), *grid], "accuracy") == grid[2]


def test_standard_error_reflects_variation_between_folds():
    x, y = make_blobs()
    site = np.arange(300) % 3
    y[site == 0] = np.roll(y[site == 0], 1)
    write_parquet(make_table(x, y, site=site))
    (setting,) = run_tune({"leave_out": "site", "shrinkage": 0, "components": 2}).grid
    site_accuracies = [
        FisherLDA()
        .fit(x[site != site_index], y[site != site_index])
        .score(x[site == site_index], y[site == site_index])
        for site_index in range(3)
    ]
    assert setting.standard_error == pytest.approx(np.std(site_accuracies, ddof=1) / np.sqrt(3))


def test_printed_settings_are_valid_config(capsys):
    write_parquet(make_iris_table())
    assert main(["tune", write_config(fit__explained=0.999), "-o", "pages/tuning.html"]) == 0
    stdout = capsys.readouterr().out
    printed_settings = yaml.safe_load(stdout[stdout.index("fit:") :])["fit"]
    assert re.search(r"^ 1 .*\*9\d\.\d\d%", stdout, re.MULTILINE)
    run_job(**{"fit__explained": 0.999} | {f"fit__{key}": value for key, value in printed_settings.items()})
    assert lda_stage.load("out").n_components == 1
    assert Path("pages/tuning.html").read_text() == run_tune(fit__explained=0.999).html()


def test_tune_publishes_nothing_and_reuses_statistics_for_other_grid(monkeypatch, one_task_per_row_group):
    write_parquet(make_table(*make_overlapping_classes()[:2]), row_group_size=100)
    first_result = run_tune()
    assert isinstance(first_result, lda_stage.Tuning)
    assert {path.parts[1] for path in snapshot_files()} == {MARKER_FILE, "cache"}
    run_job()
    published_files = {path: file_state for path, file_state in snapshot_files().items() if "folds" not in path.parts}
    monkeypatch.setattr(StatisticsPass, "process_task", None)
    with (lda_stage.filesystem.parse_path("out") / MARKER_FILE).acquire_exclusive_lock():  # A run holds this lock.
        second_result = run_tune({"shrinkage": "0.1,0.2", "components": "3"}, fit__priors="proportional")
    assert second_result.grid[0] in first_result.grid
    assert published_files.items() <= snapshot_files().items()
    with pytest.raises(TypeError):
        run_tune({"force": True})


def test_large_table_is_evaluated_on_deterministic_sample(monkeypatch, one_task_per_row_group):
    x, y, _ = make_overlapping_classes(8000)
    write_parquet(make_table(x, y).sort_by("label"), row_group_size=1500)
    unsampled_result = run_tune()
    monkeypatch.setattr(cross_validation, "MIN_SAMPLE_ROWS", 2000)
    monkeypatch.setattr(cross_validation, "MAX_SAMPLE_ROWS", 2000)
    tuning_result = run_tune(compute__workers=1)
    assert (tuning_result, tuning_result.rows, tuning_result.classified) == (
        run_tune(compute__workers=3),
        8000,
        pytest.approx(2000, abs=150),
    )
    assert tuning_result.highest.accuracy == pytest.approx(unsampled_result.highest.accuracy, abs=0.03)
    assert "sampled at random" in str(tuning_result)


@pytest.mark.slow
def test_process_and_thread_executors_return_equal_results(one_task_per_row_group):
    write_parquet(make_business_table(), row_group_size=200)
    on_cluster = run_tune(**MIXED_SETTINGS, compute__scheduler="processes", compute__workers=1, output__path="other")
    assert on_cluster == run_tune(**MIXED_SETTINGS)


@pytest.mark.slow
def test_tune_respects_memory_limit_or_rejects_job():
    x, y = make_blobs(3000, 400, 20)
    write_parquet(pa.table({"label": y, "x": x.tolist(), "site": np.arange(3000) % 300}))
    config_path = write_config(compute__memory="450MiB")
    exit_code, _, peak_bytes = measure_peak_memory("tune", config_path, "--shrinkage", "0.1")
    assert (exit_code, peak_bytes < 450 << 20) == (0, True)
    exit_code, log, peak_bytes = measure_peak_memory("tune", config_path, "--leave-out", "site")
    assert (exit_code, "fewer folds" in log, peak_bytes < 450 << 20) == (2, True, True)


def test_memory_estimate_includes_categories_of_all_folds():
    for site in range(5):
        values = {
            name: [f"{site} {i * step % 149}" for i in range(600)]
            for name, step in zip("abcd", (1, 2, 3, 5), strict=True)
        }
        write_parquet(make_table(*make_blobs(600), **values), f"in/site={site}/part.parquet")
    settings = {"input__categorical": list("abcd"), "input__max_categories": 750, "compute__memory": "450MiB"}
    assert_tune_rejected(2, "compute.memory", options={"leave_out": "site"}, **settings)


def test_invalid_options_are_named():
    write_parquet(make_table(*make_blobs(2100), same=np.ones(2100)))
    for substring, options in {
        "mutually exclusive": {"folds": 3, "leave_out": "id"},
        "is the label": {"leave_out": "label"},
        "from 2 to": {"folds": 1},
        "found 2.5": {"folds": 2.5},
        "from 0 up to 1": {"shrinkage": "0,2"},
        "is empty": {"shrinkage": ","},
        "at least 1": {"components": [0]},
    }.items():
        assert_tune_rejected(2, substring, options=options)
    assert_tune_rejected(3, "Did you mean 'same'", options={"leave_out": "sane"})
    assert_tune_rejected(3, "at most 2 components", options={"components": 10**30})
    assert_tune_rejected(3, "one fold", options={"leave_out": "same"})
    assert_tune_rejected(3, "over 2,000 distinct values", options={"leave_out": "id"})
    assert main(["tune", write_config(output__path="new"), "-o", "new/tuning.html"]) == 2


@hypothesis.settings(max_examples=20)
@hypothesis.given(st.sampled_from([2, 20, 40, 150]), st.sampled_from([0.05, 0.3, 1.5]), st.integers(0, 99))
def test_nested_predictions_match_truncated_discriminants(n_classes, spread, seed):
    generator = np.random.default_rng(seed)
    n_components = min(n_classes - 1, 100)
    centroids = spread * generator.normal(size=(n_classes, n_components))
    discriminant = Discriminant(
        np.zeros(n_components),
        np.eye(n_components),
        centroids,
        generator.dirichlet(np.full(n_classes, 5)),
        generator.uniform(0.5, 2, n_components),
    )
    labels = generator.integers(n_classes, size=300)
    scores = centroids[labels] + generator.normal(size=(300, n_components))
    component_counts = [
        component_count for component_count in range(1, n_components) if seed % 2 or generator.random() < 0.4
    ] + [n_components]
    expected = np.column_stack(
        [
            discriminant.truncate_components(component_count).classify(scores[:, :component_count]) == labels
            for component_count in component_counts
        ]
    )
    np.testing.assert_array_equal(evaluate_nested_predictions(discriminant, scores, labels, component_counts), expected)
