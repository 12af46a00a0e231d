"""Test the example configs and the scheduler recipes."""

import os
import re
import shutil
from datetime import date
from pathlib import Path

import kubernetes_validate
import polars as pl
import pytest
import yaml
from threadpoolctl import threadpool_limits

import lda_stage
from benchmarks import drift
from lda_stage.cli.main import main
from tests.helpers import (
    ROOT,
    read_manifest,
    read_state,
)
from tests.project.helpers import extract_code_blocks, run_shell


def test_wine_example_classifies_every_held_out_row(project_directory):
    run_shell("python -m pipeline.prepare wine build/data/wine; lda-stage run configs/wine.yaml")
    assert "held-out rows: 1.000 (54 of 54)" in run_shell("python -m pipeline.train build/wine --plot regions.png")
    assert read_manifest("build/wine/current")["rows"]["fitted"] == 124
    assert Path("regions.png").read_bytes().startswith(b"\x89PNG")


def test_iris_example_has_expected_accuracy(project_directory):
    run_shell("python -m pipeline.prepare iris build/data/iris")
    assert lda_stage.run("configs/iris.yaml").accuracy["fitted"] == 0.98


@pytest.mark.slow
def test_flights_example_matches_init_output_and_sklearn_accuracy(project_directory, capsys):
    from sklearn.compose import make_column_transformer
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    run_shell("python -m pipeline.prepare delays build/data/delays")
    assert main(["init", "build/data/delays", "--label", "arrival"]) == 0
    config_text = Path("configs/delays.yaml").read_text()
    assert capsys.readouterr().out.replace("build/lda", "build/delays") in config_text
    os.renames("build/data/delays", "data/flights")
    assert lda_stage.run(yaml.safe_load(extract_code_blocks("docs/features.md", "yaml")[0])).rows["written"] == 336_776
    os.renames("data/flights", "build/data/delays")
    assert main(["run", "configs/delays.yaml", "--set", "fit.basis=linear"]) == 0  # as in scikit-learn below
    scores = pl.read_parquet("build/delays/current/data")
    assert (len(scores), scores["ld1"].null_count()) == (336_776, 0)

    rows = pl.read_parquet("build/data/delays").unnest("weather", separator=".").with_columns(scores["held_out"])
    times = pl.col("time_hour").dt
    rows = rows.with_columns(time_hour_weekday=times.weekday(), time_hour_month=times.month())
    train, test = (rows.drop_nulls("arrival").filter(held_out=is_held_out) for is_held_out in (False, True))
    input_settings = yaml.safe_load(config_text)["input"]
    encoder = OneHotEncoder(drop="first", handle_unknown="infrequent_if_exist", max_categories=100, sparse_output=False)
    columns = make_column_transformer(
        (SimpleImputer(), input_settings["features"]), (encoder, input_settings["categorical"])
    )
    sklearn_pipeline = make_pipeline(
        columns, LinearDiscriminantAnalysis("eigen"), StandardScaler(), LogisticRegression(max_iter=1000)
    )
    with threadpool_limits(1):  # Other tests run in parallel.
        accuracy = sklearn_pipeline.fit(train, train["arrival"].rank("dense")).score(
            test, test["arrival"].rank("dense")
        )
    n_correct, n_rows = re.search(
        r"held-out rows: .* \((\d+) of (\d+)", run_shell("python -m pipeline.train build/delays")
    ).groups()
    assert int(n_rows) == len(test)
    assert int(n_correct) / int(n_rows) == pytest.approx(accuracy, abs=0.001)


@pytest.mark.slow
def test_synthetic_example_and_recipes_run(project_directory):
    run_shell("python -m pipeline.prepare synthetic build/data/synthetic --days 40 --rows-a-day 300")
    assert lda_stage.run("configs/synthetic.yaml").accuracy["held_out"] > 0.8

    make_command = f"make -f {ROOT}/pipeline/recipes/retrain.mk"
    assert ["Accuracy" in run_shell(make_command) for _ in range(2)] == [True, False]
    shutil.rmtree(min(Path("build/data/synthetic").iterdir()))
    assert ["Accuracy" in run_shell(make_command) for _ in range(2)] == [True, False]

    link = Path("build/nightly/current")
    published_run = link.resolve()
    link.unlink()
    # A killed process can leave the link pointing to an older run.
    link.symlink_to(f"runs/{read_state('build/nightly')['history'][0]['run']}")
    run_shell(f"! {make_command}", LDA_FIRST_DAY=str(date.today()))  # This fails checks.min_rows.
    assert link.resolve() == published_run
    assert (published_run / "data/_SUCCESS").exists()

    for name in ("nightly", "weekly"):
        for command in re.findall(
            r"^\d+ \d+ \S+ \S+ \S+ (.*)", (ROOT / f"pipeline/recipes/{name}.crontab").read_text(), re.M
        ):
            assert not re.search(r"(?<!\\)%", command)  # cron ends a command at an unescaped %.
            run_shell(command.replace(r"\%", "%"), PROJECT=os.getcwd())
        assert read_manifest("build/nightly/current")["input"]["partitions"] == {"nightly": 31, "weekly": 39}[name]
    assert [entry["verb"] for entry in read_state("build/nightly")["history"]] == ["run", "fit", "transform"]


@pytest.mark.slow
def test_nightly_config_accepts_month_of_flights_and_rejects_faults():
    """The month includes a blizzard, and a carrier whose only flight enters and leaves the window."""
    run_shell("python -m pipeline.prepare flights flights")
    flights = Path("flights")
    output_directory = Path("out")
    fault_day = date(2013, 2, 15)
    outcomes = [
        drift.run_window(flights, output_directory, day)["outcome"]
        for day in drift.iterate_days(date(2013, 1, 14), date(2013, 2, 14))
    ]
    assert "stopped" not in outcomes
    assert outcomes.count("kept") > 20
    for name in ("`air_time` in seconds", "`distance` in kilometres", "United under a new code"):
        faulty_table = drift.copy_with_fault(flights, fault_day, drift.FAULTS[name], Path("faulty"))
        assert drift.run_window(faulty_table, output_directory, fault_day)["outcome"] == "stopped"


def test_cronjob_matches_kubernetes_schema():
    job = yaml.safe_load((ROOT / "pipeline/recipes/cronjob.yaml").read_text())
    kubernetes_validate.validate(job, "1.31", strict=True)
    policy = job["spec"]["jobTemplate"]["spec"]["podFailurePolicy"]
    assert (policy["rules"][0]["action"], policy["rules"][0]["onPodConditions"][0]["type"]) == (
        "Ignore",
        "DisruptionTarget",
    )
    policy["rule"] = []
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(job, "1.31", strict=True)
