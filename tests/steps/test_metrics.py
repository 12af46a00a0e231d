"""The metrics of a job, `input.positive` and `checks.min_metrics`."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit
from sklearn import metrics as sklearn_metrics

import lda_stage
from lda_stage.steps import evaluation
from tests.helpers import (
    LOOPBACK,
    assert_rejected,
    fit_job,
    make_blobs,
    make_config,
    make_table,
    read_manifest,
    read_output,
    replace_column,
    run_job,
    write_files,
    write_parquet,
)

HOLDOUT = {"share": 0.3, "by": "id"}


def make_fraud_table(n_rows=3000, separation=1.0, seed=0, labels=("ok", "fraud")):
    generator = np.random.default_rng(seed)
    is_fraud = generator.random(n_rows) < 0.05
    x = generator.normal(size=(n_rows, 2)) + separation * is_fraud[:, None]
    return make_table(x, np.array(labels)[is_fraud.astype(int)], weight=generator.integers(0, 5, n_rows) / 2)


def compute_expected_metrics(model, rows, weights=None, positive="fraud"):
    labels = np.array(rows["label"].to_pylist())
    predictions = np.array(model.predict(rows).tolist())
    options = {"sample_weight": weights}
    expected = {
        "accuracy": sklearn_metrics.accuracy_score(labels, predictions, **options),
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(labels, predictions, **options),
        "macro_f1": sklearn_metrics.f1_score(labels, predictions, average="macro", **options),
        "log_loss": sklearn_metrics.log_loss(labels, model.predict_proba(rows), labels=model.classes, **options),
    }
    if len(model.classes) == 2:
        log_odds = model.discriminant.compute_log_odds(model.transform(rows), list(model.classes).index(positive))
        expected["roc_auc"] = sklearn_metrics.roc_auc_score(labels == positive, log_odds, **options)
        expected["average_precision"] = sklearn_metrics.average_precision_score(labels == positive, log_odds, **options)
    return expected


def assert_split_metrics(result, rows, is_weighted=False, positive="fraud"):
    model = lda_stage.load(result.path)
    is_held_out = read_output()["held_out"].to_numpy()
    for split, mask in (("fitted", ~is_held_out), ("held_out", is_held_out)):
        weights = rows["weight"].to_numpy()[mask] if is_weighted else None
        expected = compute_expected_metrics(model, rows.filter(mask), weights, positive)
        assert result.metrics[split] == pytest.approx(expected, abs=1e-6)
    assert read_manifest()["metrics"] == result.metrics


@pytest.mark.usefixtures("one_task_per_row_group")
@pytest.mark.parametrize("separation", [1, 3, 12])
@pytest.mark.parametrize(("is_weighted", "predict"), [(False, False), (True, False), (True, True)])
def test_two_class_metrics_match_scikit_learn(separation, is_weighted, predict):
    rows = make_fraud_table(separation=separation)
    labels = rows["label"].to_numpy().copy()
    labels[:10] = "fraud"  # With a large separation, their probabilities are saturated.
    rows = replace_column(rows, "label", labels)
    rows = replace_column(rows, "x0", rows["x0"].to_numpy().round())
    rows = replace_column(rows, "x1", rows["x1"].to_numpy().round())
    write_parquet(rows, row_group_size=1000)
    result = run_job(fit__holdout=HOLDOUT, input__weight="weight" if is_weighted else None, output__predict=predict)
    assert_split_metrics(result, rows, is_weighted)


@pytest.mark.parametrize("n_classes", [3, 120])
def test_multiclass_metrics_and_class_precision_match_scikit_learn(n_classes):
    rows = make_table(*make_blobs(4000, 3, n_classes), weight=np.arange(4000) % 7 + 0.5)
    write_parquet(rows)
    result = run_job(fit__holdout=HOLDOUT, input__weight="weight")
    assert_split_metrics(result, rows, is_weighted=True)
    rows = rows.filter(read_output()["held_out"])
    precision, recall, *_ = sklearn_metrics.precision_recall_fscore_support(
        rows["label"],
        lda_stage.load("out").predict(rows),
        sample_weight=rows["weight"],
        average=None,
        zero_division=np.nan,
    )
    stored_evaluation = json.loads(Path("out/current/evaluation.json").read_text())["held_out"]
    np.testing.assert_allclose(
        np.array([stored_evaluation["precision"], stored_evaluation["recall"]], float), [precision, recall]
    )


@pytest.mark.usefixtures("one_task_per_row_group")
def test_metrics_are_equal_under_each_command_and_from_the_cache():
    write_parquet(make_fraud_table(), row_group_size=700)
    settings = {"fit__holdout": HOLDOUT, "input__weight": "weight", "checks__min_metrics": {"roc_auc": 0.7}}
    expected = fit_job(**settings).metrics
    assert expected["held_out"]["roc_auc"] > 0.7
    assert lda_stage.transform(make_config(**settings)).metrics == expected
    assert run_job(**settings).metrics == expected
    Path("out/current/sample.parquet").unlink()
    cached_result = run_job(**settings)
    assert (cached_result.status, cached_result.metrics, read_manifest()["tasks"]["transformed"]) == (
        "published",
        expected,
        0,
    )


@pytest.mark.slow
@pytest.mark.usefixtures("one_task_per_row_group")
def test_metrics_on_a_cluster_match_scikit_learn():
    from distributed import Client

    rows = make_fraud_table()
    write_parquet(rows, row_group_size=700)
    with Client(n_workers=1, threads_per_worker=2, **LOOPBACK) as client:
        result = lda_stage.run(make_config(fit__holdout=HOLDOUT, input__weight="weight"), client=client)
    assert_split_metrics(result, rows, is_weighted=True)


def test_sampled_fitted_rows_have_only_an_accuracy(monkeypatch):
    monkeypatch.setattr(evaluation, "_MAX_TOTAL_MULTIPLICATIONS", 1)
    monkeypatch.setattr(evaluation, "_MAX_ROW_MULTIPLICATIONS", 3)
    write_parquet(make_table(*make_blobs()))
    metrics = run_job(fit__holdout=HOLDOUT).metrics
    assert [name for name, value in metrics["fitted"].items() if value is not None] == ["accuracy"]
    assert None not in metrics["held_out"].values()


def test_unknown_label_is_a_negative_class_with_zero_recall():
    rows = make_fraud_table()
    write_parquet(rows)
    model = lda_stage.load(fit_job().path)
    labels = np.where(np.arange(len(rows)) < 30, "other", rows["label"].to_pylist())
    write_parquet(replace_column(rows, "label", labels))
    metrics = lda_stage.transform(make_config()).metrics
    assert metrics["held_out"] is None
    expected_f1 = sklearn_metrics.f1_score(labels, model.predict(rows).astype(str), average="macro")
    expected_auc = sklearn_metrics.roc_auc_score(labels == "fraud", model.predict_proba(rows)[:, 0])
    assert (metrics["fitted"]["macro_f1"], metrics["fitted"]["roc_auc"]) == pytest.approx((expected_f1, expected_auc))


@pytest.mark.parametrize("positive", ["fraud", "ok"])
@pytest.mark.parametrize(
    "settings", [{}, {"fit__scaling": "unit", "fit__shrinkage": 0.5, "fit__center": False, "fit__priors": "equal"}]
)
def test_first_component_and_added_columns_increase_toward_positive_class(positive, settings):
    rows = make_fraud_table()
    write_parquet(rows)
    result = run_job(input__positive=positive, output__predict=True, fit__holdout=HOLDOUT, **settings)
    assert_split_metrics(result, rows, positive=positive)
    output = read_output()
    model = lda_stage.load("out")
    assert output.column_names[-4:] == ["prediction", "probability", "log_odds", "positive_probability"]
    assert model.classes[model.positive_index] == positive
    assert np.corrcoef(output["ld1"], output["log_odds"])[0, 1] == pytest.approx(1)
    np.testing.assert_allclose(output["positive_probability"], model.predict_proba(rows)[:, model.positive_index])
    np.testing.assert_allclose(expit(output["log_odds"]), output["positive_probability"])


@pytest.mark.parametrize("settings", [{"fit__align": True}, {"fit__keep_within": 1}])
def test_positive_class_overrides_the_reference(settings):
    write_parquet(make_fraud_table())
    for positive, expected_sign in ((None, 1), ("ok", -1), ("fraud", 1)):
        run_job(input__positive=positive, **settings)
        assert np.sign(lda_stage.load("out").projection[0, 0]) == expected_sign


def test_saved_model_retains_positive_class_and_skipped_rows_are_null():
    rows = make_fraud_table()
    write_parquet(rows)
    lda_stage.save(lda_stage.load(fit_job(input__positive="ok", input__missing="skip").path), "saved")
    write_parquet(replace_column(rows, "x0", [None, *rows["x0"].to_pylist()[1:]]).drop_columns("label"))
    lda_stage.transform(make_config(output__predict=True, output__dtype="float32"), model="saved")
    probabilities = read_output()["positive_probability"]
    assert (probabilities.type, probabilities.null_count) == (pa.float32(), 1)
    assert np.nanmean(probabilities.to_numpy()) > 0.9
    assert_rejected(
        2, "input.positive is 'fraud'", "fitted with 'ok'", command=lda_stage.transform, input__positive="fraud"
    )


@pytest.mark.parametrize(
    ("labels", "positive"), [((True, False), False), ((True, False), "false"), ((1, 0), 0), ((2.0, 1.0), "1")]
)
def test_positive_class_is_parsed_in_the_type_of_the_label(labels, positive):
    write_parquet(make_fraud_table(300, labels=labels))
    assert lda_stage.load(fit_job(input__positive=positive).path).positive_index == 0


def test_positive_class_may_be_a_class_label_name():
    features = {"label": {"_type": "ClassLabel", "names": ["ok", "fraud"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    write_parquet(make_fraud_table(300, labels=(0, 1)).replace_schema_metadata(metadata))
    assert lda_stage.load(fit_job(input__positive="ok").path).positive_index == 0


def test_invalid_settings_are_rejected():
    assert_rejected(2, "checks.min_metrics", "balanced_accuracy", "'auc'", checks__min_metrics={"auc": 0.8})
    assert_rejected(2, "checks.min_metrics.roc_auc", "found 80", checks__min_metrics={"roc_auc": 80})
    write_parquet(make_fraud_table(300))
    assert_rejected(3, "input.positive is 'Fraud'", "'fraud', 'ok'", input__positive="Fraud")
    write_parquet(make_fraud_table(300).append_column("log_odds", pa.array(range(300))))
    assert_rejected(2, "two columns named 'log_odds'", input__positive="fraud", output__predict=True)
    write_parquet(make_table(*make_blobs()))
    run_job()
    for command in (lda_stage.run, lda_stage.fit, lda_stage.transform):
        assert_rejected(3, "input.positive requires a label with 2 classes", command=command, input__positive=1)
        assert_rejected(3, "roc_auc, which requires 2 classes", command=command, checks__min_metrics={"roc_auc": 0.5})


@pytest.mark.parametrize("command", [lda_stage.run, lda_stage.fit, lda_stage.transform])
def test_min_metrics_check_applies_to_held_out_rows(command):
    write_parquet(make_fraud_table())
    held_out = run_job(fit__holdout=HOLDOUT).metrics["held_out"]
    assert command(make_config(fit__holdout=HOLDOUT, checks__min_metrics=held_out)).status == "up_to_date"
    message = assert_rejected(
        4,
        f"held-out balanced_accuracy is {held_out['balanced_accuracy']:.6g}, expected at least 0.7.",
        f"held-out log_loss is {held_out['log_loss']:.6g}, expected at most 0.01.",
        command=command,
        fit__holdout=HOLDOUT,
        checks__min_metrics={"accuracy": 0.9, "balanced_accuracy": 0.7, "log_loss": 0.01},
    )
    assert "held-out accuracy" not in message


def test_min_metrics_check_fails_if_a_metric_is_undefined(caplog):
    rows = make_fraud_table()
    write_files(rows, replace_column(rows, "id", np.full(len(rows), -1)).filter(rows["label"].to_numpy() == "ok"))
    limits = {"roc_auc": 0.5}
    assert_rejected(4, "checks.min_metrics failed: no labelled rows are held out", checks__min_metrics=limits)
    assert_rejected(4, "held-out roc_auc is undefined", fit__where="id >= 0", checks__min_metrics=limits)
    fit_job()
    write_files(rows.drop_columns("label"), rows.drop_columns("label"))
    assert lda_stage.transform(make_config(checks__min_metrics=limits)).metrics == {"fitted": None, "held_out": None}
    assert "checks.min_metrics is not evaluated" in caplog.text
