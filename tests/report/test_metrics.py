"""The metrics in `show`, `show --json` and the report."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import lda_stage
from lda_stage.cli.main import main
from tests.helpers import ROOT, make_table, read_manifest, run_job, write_config, write_parquet


def write_imbalanced_table(class_fractions, separation, group_size=1, n_rows=8000):
    """Write rows whose label and, except for low-variance noise, whose features are constant in each group."""
    generator = np.random.default_rng(0)
    n_groups = n_rows // group_size
    codes = generator.choice(len(class_fractions), n_groups, p=class_fractions)
    x = generator.normal(size=(n_groups, 3)) + separation * np.eye(3)[codes]
    x = x.repeat(group_size, axis=0) + 0.01 * generator.normal(size=(n_rows, 3))
    labels = np.array(["common", "<rare>", "third"])[codes].repeat(group_size)
    write_parquet(make_table(x, labels, group=np.arange(n_rows) // group_size))


def run_show(capsys, *arguments):
    capsys.readouterr()
    assert main(["show", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def get_summary(capsys):
    return " ".join(run_show(capsys, "out").split("\nModel ")[0].split())


def test_summary_of_rare_class_leads_with_ranking_metrics(capsys):
    write_imbalanced_table([0.975, 0.025], separation=0.9)
    metrics = run_job(fit__holdout={"share": 0.3}, output__report=True).metrics["held_out"]
    summary = get_summary(capsys)
    assert summary.startswith(
        f"ROC AUC is {metrics['roc_auc']:.4f} and average precision is {metrics['average_precision']:.4f} for '<rare>'"
    )
    assert "the model is" not in summary
    assert "fit.priors: equal" in summary
    page = Path("out/current/report.html").read_text()
    assert "ROC curve" in page
    assert "Precision-recall curve" in page
    assert "<rare>" not in page
    curves = json.loads(Path("out/current/evaluation.json").read_text())["held_out"]["curves"]
    assert np.trapezoid(curves["recall"], curves["false_positive_rate"]) == pytest.approx(metrics["roc_auc"], abs=0.002)


@pytest.mark.parametrize(
    ("class_fractions", "separation", "expected_start", "is_better"),
    [
        ([0.9, 0.1], 0, "ROC AUC is", False),
        ([0.8, 0.1, 0.1], 0, "Balanced accuracy", False),
        ([0.8, 0.1, 0.1], 2, "Balanced accuracy", True),
        ([0.5, 0.5], 2, "Accuracy is", True),
    ],
)
def test_summary_compares_the_suitable_metric_with_its_baseline(
    class_fractions, separation, expected_start, is_better, capsys
):
    write_imbalanced_table(class_fractions, separation)
    run_job(fit__holdout={"share": 0.3, "by": "id"})
    summary = get_summary(capsys)
    assert summary.startswith(expected_start)
    assert ("not clearly better" not in summary) == is_better
    assert "groups" not in summary


@pytest.mark.parametrize("class_fractions", [[0.5, 0.5], [0.8, 0.2], [0.7, 0.15, 0.15]])
def test_standard_errors_count_groups(class_fractions, capsys):
    write_imbalanced_table(class_fractions, separation=0.6, group_size=100)
    n_groups = run_job(fit__holdout={"share": 0.25, "by": "group"}).rows["held_out"] // 100
    summary = get_summary(capsys)
    assert "not clearly better" in summary
    assert f"not the rows: effectively about {n_groups}." in summary
    run_job(fit__holdout={"share": 0.5, "by": "id"}, fit__priors="equal")
    assert "not clearly better" not in get_summary(capsys)


def test_json_of_run_and_show_have_the_metrics_of_the_manifest(capsys):
    write_imbalanced_table([0.9, 0.1], separation=2, n_rows=1000)
    assert main(["run", write_config(input__positive="common", fit__holdout={"share": 0.3}), "--json"]) == 0
    metrics = json.loads(capsys.readouterr().out)["metrics"]
    show_output = json.loads(run_show(capsys, "out", "--json"))
    assert show_output["metrics"] == metrics == read_manifest()["metrics"]
    assert (show_output["classes"], show_output["positive"]) == (["<rare>", "common"], "common")
    evaluation = json.loads(Path("out/current/evaluation.json").read_text())
    assert show_output["precision"] == {split: evaluation[split]["precision"] for split in metrics}
    assert show_output["recall"] == {split: evaluation[split]["recall"] for split in metrics}
    lda_stage.save(lda_stage.load("out"), "saved")
    assert json.loads(run_show(capsys, "saved", "--json"))["metrics"] == {"fitted": None, "held_out": None}


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_earlier_formats_show_the_metrics_that_follow_from_their_counts(name, capsys):
    shutil.copytree(ROOT / "tests/stored" / name, "out", symlinks=True)
    show_output = json.loads(run_show(capsys, "out", "--json"))
    metrics = show_output["metrics"]["fitted"]
    precision = np.array(show_output["precision"]["fitted"])
    recall = np.array(show_output["recall"]["fitted"])
    assert metrics == {
        "accuracy": read_manifest()["accuracy"]["fitted"],
        "balanced_accuracy": pytest.approx(recall.mean()),
        "macro_f1": pytest.approx((2 * precision * recall / (precision + recall)).mean()),
        "log_loss": None,
    }
    assert "macro F1" in run_show(capsys, "out")
    assert main(["report", "out"]) == 0
