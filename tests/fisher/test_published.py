"""Compare results with those published in books and by other programs. Component signs are arbitrary."""

import json
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import train_test_split

import lda_stage
from tests.helpers import (
    IRIS_EIGENVALUES,
    assert_equal_up_to_sign,
    fit_model,
    get_public_data,
    load_dataset,
    make_iris_table,
    make_table,
    read_output,
    read_scores,
    run_job,
    write_parquet,
)


def read_public_csv(name):
    return pl.read_csv(get_public_data(name), null_values="NA", infer_schema_length=None)


def run_on_frame(frame, label, **settings):
    write_parquet(frame.to_arrow())
    result = run_job(**{"input__label": label, "input__features": "*"} | settings)
    return lda_stage.load(result.path), json.loads(Path(result.path, "evaluation.json").read_text())


def test_crude_oil_matches_published_results():
    published_results = json.loads(get_public_data("crude_oil_27.published.json").read_text())
    model, _ = run_on_frame(read_public_csv("crude_oil_27.csv"), "zone", fit__scaling="unit", fit__center=False)
    with np.load("out/current/statistics.npz") as statistics:
        assert_allclose(statistics["between"], published_results["B"], rtol=1e-7)
        assert_allclose(statistics["within"], published_results["W"], rtol=1e-7)
    assert_allclose(model.eigenvalues, published_results["eigenvalues"], rtol=1e-12)
    assert_equal_up_to_sign(model.projection, published_results["unit_eigenvectors_as_columns"], 1e-8)
    assert_equal_up_to_sign(
        np.column_stack(read_output().select(["ld1", "ld2"])), published_results["projected_uncentred"], 1e-8
    )


def test_steel_matches_published_two_class_statistics():
    two_class_statistics = run_on_frame(read_public_csv("steel.csv"), "temperature")[0].diagnostics["two_classes"]
    assert_allclose(two_class_statistics["fisher_function"], [-1.633, 1.820], atol=5e-4)
    assert_allclose(two_class_statistics["t"], [-1.58, 1.48], atol=5e-3)


def test_wine_with_equal_pooling_matches_published_eigenvalues():
    x, _, y, _ = train_test_split(*load_dataset("wine"), test_size=0.3, random_state=0)
    model = fit_model(make_table(x, y), fit__pooling="equal", fit__scaling="unit_standardized")
    assert_allclose(model.eigenvalues, np.array([452.721581245, 156.43636122]) * 3 / 121, rtol=1e-9)
    assert_allclose(np.linalg.norm(model.projection * x.std(axis=0)[:, None], axis=0), 1)


def test_iris_matches_r_mass():
    model = fit_model(make_iris_table(), fit__scaling="unbiased")
    mass_coefficients = [
        [0.8293776, 1.5344731, -2.2012117, -2.8104603],
        [0.02410215, 2.16452123, -0.93192121, 2.83918785],
    ]
    assert_equal_up_to_sign(model.projection, np.transpose(mass_coefficients), 1e-7)
    assert_allclose(model.eigenvalues, IRIS_EIGENVALUES, atol=1e-7)
    tests = model.diagnostics["tests"]
    assert_allclose(
        [test["value"] for test in tests.values()], [0.02343863, 1.19189883, 32.47732024, 32.1919292], atol=1e-8
    )
    # The expected values are the output of R's summary(manova(...)).
    assert_allclose([test["F"] for test in tests.values()], [199.15, 53.466, 580.53, 1166.96], rtol=1e-4)
    assert [(test["df1"], test["df2"]) for test in tests.values()] == [(8, 288), (8, 290), (8, 286), (4, 145)]
    second_component_test = model.diagnostics["axis_tests"][1]
    assert_allclose(
        [
            second_component_test["value"],
            second_component_test["F"],
            second_component_test["df1"],
            second_component_test["df2"],
        ],
        [0.77797, 13.794, 3, 145],
        rtol=1e-4,
    )


def test_penguins_matches_published_coefficients():
    settings = {"input__features": ["*_mm", "body_mass_g"], "input__missing": "skip"}
    model, _ = run_on_frame(read_public_csv("penguins.csv"), "species", fit__scaling="unbiased", **settings)
    assert model.scatter.counts.sum() == 342
    assert_equal_up_to_sign(model.projection[:, 0], [-0.08832666, 1.03730494, -0.08616282, -0.00129952], 1e-8)
    assert_allclose(model.explained_variance_ratio, [0.866, 0.134], atol=5e-4)


def test_ucla_jobs_matches_published_coefficients_and_confusion_matrix():
    frame = read_public_csv("ucla_jobs.csv")
    model, evaluation = run_on_frame(frame, "job", fit__scaling="unbiased", input__exclude="id")
    assert_equal_up_to_sign(model.projection[:, 0], [0.09198065, -0.19427415, 0.15499199], 1e-8)
    assert_allclose(model.predict_proba(frame)[0], [0.9037622, 0.08894785, 0.00728999], atol=1e-7)
    assert [row[:3] for row in evaluation["fitted"]["matrix"][:3]] == [[68, 13, 4], [16, 67, 10], [3, 13, 50]]


def test_crops_matches_published_variance_ratios_and_accuracy():
    model, evaluation = run_on_frame(read_public_csv("crops.csv"), "crop", fit__scaling="unbiased")
    assert_allclose(model.explained_variance_ratio, [0.7364, 0.1985, 0.0576, 0.0075], atol=5e-5)
    assert (sum(evaluation["fitted"]["correct"]), sum(evaluation["fitted"]["rows"])) == (18, 36)


def test_vowels_matches_published_error_counts():
    frame = pl.concat(
        read_public_csv(f"vowel_{split}.csv").with_columns(split=pl.lit(split)) for split in ("train", "test")
    )
    _, evaluation = run_on_frame(frame, "y", fit__where="split = 'train'")
    counts = [evaluation[split] for split in ("fitted", "held_out")]
    assert [
        (sum(split_counts["rows"]) - sum(split_counts["correct"]), sum(split_counts["rows"])) for split_counts in counts
    ] == [(167, 528), (257, 462)]


def test_dry_bean_has_full_rank_despite_feature_scales():
    model, _ = run_on_frame(read_public_csv("dry_bean.csv"), "Class")
    assert model.diagnostics["rank"] == 16
    assert_allclose(model.eigenvalues[:2], [17.2170920, 6.8714121], atol=1e-7)


@pytest.mark.parametrize("name", ["iris", "wine", "digits"])
@pytest.mark.parametrize("equal_priors", [False, True])
def test_scores_and_probabilities_match_sklearn(name, equal_priors):
    x, y = load_dataset(name)
    write_parquet(make_table(x, y))
    run_job(fit__priors="equal" if equal_priors else "proportional", output__predict=True)
    priors = np.full(y.max() + 1, 1 / (y.max() + 1)) if equal_priors else None
    oracle = LinearDiscriminantAnalysis(priors=priors).fit(x, y)
    model = lda_stage.load("out")
    assert_equal_up_to_sign(read_scores(), oracle.transform(x), 1e-8)
    assert_allclose(model.discriminant.priors, oracle.priors_, atol=1e-15)
    assert_allclose(model.predict_proba(x), oracle.predict_proba(x), atol=1e-8)
    assert_allclose(read_output()["probability"], oracle.predict_proba(x).max(axis=1), atol=1e-8)
    assert read_output()["prediction"].to_pylist() == model.predict(x).tolist() == oracle.predict(x).tolist()


NIST_DIRECTORY = Path(scipy.stats.__file__).parent / "tests/data/nist_anova"


@pytest.mark.parametrize("name", ["SiRstv", "AtmWtAg", *(f"SmLs0{i}" for i in range(1, 10))])
def test_sums_of_squares_match_nist_certified_values(name, one_task_per_row_group):
    contents = (NIST_DIRECTORY / f"{name}.dat").read_text()
    certified_values = [
        float(re.search(rf"^{row} \w+ +\d+ (\S+)", contents, re.MULTILINE)[1]) for row in ("Between", "Within")
    ]
    y, x = np.loadtxt(NIST_DIRECTORY / f"{name}.dat", skiprows=60).T
    write_parquet(make_table(x[:, None], y), row_group_size=len(x) // 4)
    scatter = fit_model().scatter
    input_rounding = np.spacing(x.max()) / x.std()
    assert_allclose(
        [scatter.between[0, 0], scatter.within[0, 0]], certified_values, rtol=max(2 * input_rounding, 1e-13)
    )
