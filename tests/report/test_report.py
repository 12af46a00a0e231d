"""The HTML report, the output of `show`, and the sample and confusion counts that they use."""

import json
import os
import re
import shutil
import subprocess
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import lda_stage
from lda_stage.cli.main import main
from lda_stage.fisher import confusion
from lda_stage.report.artifacts import read_artifacts
from tests.helpers import (
    assert_equal_up_to_sign,
    fit_job,
    make_blobs,
    make_config,
    make_iris_table,
    make_table,
    run_job,
    write_config,
    write_parquet,
)

MARKUP_STRINGS = ["<script>x</script>", r"$\frac$", "[/bold]", "山鸢尾", ":smile: {{ 1 }}"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.texts = []
        self.links = []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


def run_show(capsys, path="out"):
    assert main(["show", path]) == 0
    return capsys.readouterr().out


@pytest.fixture
def run_with_markup_names():
    x, y = make_blobs(500, 5, 5)
    rows = make_table(x, np.array(MARKUP_STRINGS)[y], site=np.arange(500) % 2)
    write_parquet(rows.rename_columns(["id", "label", *(f"x {name}" for name in MARKUP_STRINGS), MARKUP_STRINGS[0]]))
    run_job(output__report=True, fit__select=5, fit__holdout={"share": 0.3, "by": "id"})


def test_user_strings_are_rendered_verbatim(run_with_markup_names, capsys):
    page = Page("out/current/report.html")
    console_output = run_show(capsys)
    assert "script" not in page.tags
    assert page.links == ["data:,"]
    assert "<script" not in lda_stage.tune(make_config(), leave_out=MARKUP_STRINGS[0], shrinkage=0).html()
    for name in MARKUP_STRINGS:
        assert name in page.texts
        assert f"x {name}" in page.texts
        assert name in console_output


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
@pytest.mark.slow
def test_browser_loads_no_resources_and_logs_no_errors(run_with_markup_names):
    offline_flags = (
        "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
    )
    command = ["chromium", "--headless", *offline_flags.split(), "--disable-sync", "--user-data-dir=profile"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    url = Path("out/current/report.html").resolve().as_uri()
    completed_process = subprocess.run(
        [*command, "--enable-logging=stderr", "--dump-dom", url], capture_output=True, timeout=90
    )
    assert "山鸢尾".encode() in completed_process.stdout
    assert b":CONSOLE" not in completed_process.stderr  # The console reports blocked requests and invalid SVG shapes.


def test_show_prints_discriminant_functions(capsys):
    write_parquet(make_iris_table())
    run_job(fit__scaling="unbiased")
    console_output = run_show(capsys)
    assert "ld1 = -0.829 x0 - 1.53 x1 + 2.2 x2 + 2.81 x3 - 2.11" in console_output
    assert re.search(r"ld1 +32\.1919 +99\.12%", console_output)
    assert "98.00% (147 of 150)" in console_output
    run_job(fit__shrinkage=0.1)
    assert "are invalid, because the fit uses shrinkage" in run_show(capsys)


@pytest.mark.parametrize(
    "shape",
    [(60, 1, 2), (200, 2, 2), (300, 2, 3), (2600, 16, 26), pytest.param((4000, 40, 1000), marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("source", ["run", "run with report", "fit with report", "saved model"])
def test_every_run_type_has_report(shape, source, capsys):
    write_parquet(make_table(*make_blobs(*shape)))
    result = (fit_job if "fit" in source else run_job)(output__report="report" in source)
    lda_stage.save(lda_stage.load(result.path), "saved")
    path = "saved" if source == "saved model" else "out"
    assert main(["report", path, "-o", "page.html"]) == 0
    page = Path("page.html").read_text()
    assert len(page) < 600_000
    assert not re.search(r"\bnan\b|\binf\b", page)
    assert ("PCA: the components" in page) == ("report" in source)
    assert ("Confusion" in page) == (source != "saved model" and shape[2] <= 30)
    console_output = run_show(capsys, path)
    assert ("Confusion" in console_output) == (source != "saved model" and shape[2] <= 12)
    assert re.match("Accuracy is not known" if source == "saved model" else r"Accuracy is [\d.]+% on", console_output)
    if "report" in source:
        assert page == Path(result.path, "report.html").read_text()


def test_sample_is_bounded_deterministic_and_includes_rare_class(one_task_per_row_group):
    x, y = make_blobs(60_000)
    y[[17, 40_000]] = 3
    write_parquet(make_table(x, y), row_group_size=7000)
    samples = [
        pq.read_table(f"{run_job(output__path=f'out{n_workers}', compute__workers=n_workers).path}/sample.parquet")
        for n_workers in (1, 3)
    ]
    assert samples[0] == samples[1]
    assert np.bincount(samples[0]["label"]).tolist() == [400, 400, 400, 2]
    assert samples[0].column_names == ["label", "held_out", "ld1", "ld2"]  # Features require output.report.
    with_report = pq.read_table(f"{run_job(output__report=True).path}/sample.parquet")
    assert set(with_report["feature:x0"].to_pylist()) <= set(x[:, 0])


def test_confusion_counts_are_exact_with_many_classes():
    x, y = make_blobs(3000, 8, 150)
    y[-300:] = 149
    write_parquet(make_table(x, y))
    run_job()
    evaluation = json.loads(Path("out/current/evaluation.json").read_text())
    predicted_labels = lda_stage.load("out").predict(x)
    matrix = np.array(evaluation["fitted"]["matrix"])
    last_class_index = evaluation["matrix_classes"].index(149)
    assert (matrix.shape, matrix.sum()) == ((101, 101), 3000)
    assert matrix[last_class_index, last_class_index] == ((y == 149) & (predicted_labels == 149)).sum()
    assert evaluation["fitted"]["correct"][:-1] == np.bincount(y, predicted_labels == y).tolist()


def get_evaluation_summary(capsys, path="out"):
    """Return the evaluation summary that `show` prints, and assert that the HTML report contains it too."""
    summary = " ".join(run_show(capsys, path).split("\nModel ")[0].split())
    assert main(["report", path, "-o", "page.html"]) == 0
    assert summary in " ".join(filter(None, Page("page.html").texts))
    return summary


def test_summary_compares_held_out_accuracy_with_majority_class(capsys):
    x, y = make_blobs(1000)
    y[y == 2] = 0
    write_parquet(make_table(x, y))
    accuracy = run_job(fit__where="id < 600").accuracy["held_out"]
    majority_fraction = np.mean(y[600:] == 0)
    assert get_evaluation_summary(capsys) == (
        f"Accuracy is {accuracy:.2%} on 400 held-out rows. "
        f"The majority-class baseline (always predicting '0') is {majority_fraction:.2%}."
    )


def test_summary_warns_of_optimistic_or_baseline_accuracy(capsys):
    write_parquet(make_table(np.random.default_rng(0).normal(size=(400, 150)), np.arange(400) % 2))
    run_job()
    assert "No labelled rows are held out, so that is optimistic" in get_evaluation_summary(capsys)
    fitted_accuracy = run_job(fit__where="id < 200").accuracy["fitted"]
    summary = get_evaluation_summary(capsys)
    assert "not clearly better than the baseline" in summary
    assert f"The {fitted_accuracy:.2%} on fitted rows is optimistic" in summary
    assert "fit measures it only with" in get_evaluation_summary(capsys, fit_job(output__path="model").path)


def test_transform_report_describes_new_rows_and_drift(capsys):
    write_parquet(make_table(*make_blobs()))
    run_job()
    x, y = make_blobs(200, seed=1)
    y[:7] = 9
    write_parquet(make_table(x, y))
    assert main(["transform", write_config(output__report=True)]) == 0
    assert re.search(r"Accuracy: [\d.]+ labelled", capsys.readouterr().err)
    summary = get_evaluation_summary(capsys)
    assert "on 200 labelled rows" in summary
    assert "has no class for the label of 7" in summary
    for rendered_report in (run_show(capsys), Path("page.html").read_text()):
        assert "fitted rows" not in rendered_report.lower()
        assert "(unknown)" in rendered_report
        assert "Drift is the discordance" in rendered_report
        assert "The drift of the rows compares" in rendered_report


@pytest.mark.parametrize("n_classes", [40, 140])
def test_many_classes_get_worst_class_and_confused_pair_tables(n_classes, capsys, one_task_per_row_group):
    """The confused pair is the two smallest classes, which the confusion matrix omits when there are 140 classes."""
    y = np.repeat(np.arange(n_classes), [60] * (n_classes - 2) + [30, 10])
    centers = 6 * np.random.default_rng(0).normal(size=(n_classes, 8))
    centers[-1] = centers[-2]
    x = centers[y] + np.random.default_rng(1).normal(size=(len(y), 8))
    write_parquet(make_table(x, y).take(np.random.default_rng(2).permutation(len(y))), row_group_size=3000)
    run_job(output__report=True)
    predicted_labels = lda_stage.load("out").predict(x)
    error_counts = Counter(zip(y[y != predicted_labels], predicted_labels[y != predicted_labels], strict=True))
    (actual_class, predicted_class), error_count = error_counts.most_common(1)[0]
    console_output = run_show(capsys)
    assert (actual_class, predicted_class) == (n_classes - 1, n_classes - 2)
    assert re.search(rf"Lowest recall, fitted rows\n.*\n.*\n {actual_class} +10 +{10 - error_count} ", console_output)
    assert re.search(
        rf"Most confused pairs, fitted rows\n.*\n.*\n {actual_class} +{predicted_class} +{error_count} ", console_output
    )
    assert "Most confused pairs" in Path("out/current/report.html").read_text()


def test_confused_pairs_are_bounded_with_notice(monkeypatch, capsys):
    monkeypatch.setattr(confusion, "MAX_PAIRS", 5)
    write_parquet(make_table(*make_blobs(3000, 2, 140)))
    run_job()
    assert len(json.loads(Path("out/current/evaluation.json").read_text())["fitted"]["pairs"]) == 5
    assert "a count may be too low" in run_show(capsys)


def test_colors_are_assigned_to_separated_classes():
    x, y = make_blobs(6000, 4, 60)
    x = 0.2 * x + np.random.default_rng(3).normal(size=x.shape)
    shift_by_class = {7: (12, 0), 19: (-12, 3), 33: (0, 12), 58: (2, -12)}
    for label, shift in shift_by_class.items():
        x[y == label, :2] += shift
    write_parquet(make_table(x, y))
    artifacts = read_artifacts(lda_stage.filesystem.parse_path(run_job().path))
    assert shift_by_class.keys() <= set(artifacts.highlighted_classes)
    assert np.bincount(artifacts.sample_codes)[list(shift_by_class)].min() == 40


def test_pca_uses_standardized_features_and_omits_dropped_features():
    from sklearn.decomposition import PCA
    from sklearn.preprocessing import scale

    x, y = make_blobs(200, 3)
    write_parquet(make_table(np.column_stack([x * [1, 1e4, 1e-3], 2 * x[:, 0], np.ones(200)]), y))
    run_job(output__report=True)
    sample = pq.read_table("out/current/sample.parquet").sort_by("feature:x0")
    assert {name for name in sample.column_names if ":" in name} == {"feature:x0", "feature:x1", "feature:x2"}
    actual = np.column_stack([sample["pc1"], sample["pc2"]])
    assert_equal_up_to_sign(actual - actual.mean(axis=0), PCA(2).fit_transform(scale(x))[x[:, 0].argsort()], 1e-8)
    bars = re.findall(r'class="bars">.*?</table>', Path("out/current/report.html").read_text(), re.DOTALL)
    assert set(re.findall(r"<td>(x\d)", "".join(bars))) == {"x0", "x1", "x2"}


def test_forward_selection_steps_are_shown(capsys):
    write_parquet(make_iris_table())
    run_job(fit__select=2, output__report=True)
    assert re.search(r"x2 +1 +0.05863 +1180 +<1e-16\n x1 +2 +0.03688 +43.04", run_show(capsys))
    assert {"Selected features", "43.04"} <= set(Page("out/current/report.html").texts)


@pytest.mark.parametrize("shape", [(60, 1, 2), (300, 5, 4), (60, 70, 3), (900, 30, 140)])
def test_every_tuning_result_has_report(shape):
    write_parquet(make_table(*make_blobs(*shape)))
    html = lda_stage.tune(make_config(), components="all").html()
    Path("page.html").write_text(html)
    page = Page("page.html")
    assert ("svg" in page.tags, "script" in page.tags, page.links) == (True, False, ["data:,"])
    assert not re.search(r"\bnan\b|\binf\b", html)


def test_summary_names_class_with_zero_recall(capsys):
    x, y = make_blobs(1500)
    y[:12] = 7
    write_parquet(make_table(x, y))
    run_job()
    assert "Recall is zero for these classes: '7'." in get_evaluation_summary(capsys)


def test_summary_does_not_depend_on_weight_scale(capsys):
    x, y = make_blobs(600, 2)
    summaries = set()
    for weight in (0.02, 1, 1e4):
        write_parquet(make_table(x + 3 * np.random.default_rng(5).normal(size=x.shape), y, w=np.full(600, weight)))
        run_job(input__weight="w", fit__where="id < 400")
        summaries.add(re.sub("'.'", "", get_evaluation_summary(capsys)))
    (summary,) = summaries
    assert "on 200 held-out rows, weighted" in summary


def test_summary_omits_baseline_when_held_out_labels_are_unknown(capsys):
    x, y = make_blobs()
    write_parquet(make_table(x, np.where(np.arange(300) < 200, y, 9)))
    run_job(fit__where="id < 200")
    summary = get_evaluation_summary(capsys)
    assert "baseline" not in summary
    assert "has no class for the label of 100" in summary
