"""`run` restricts its plan to the published model, and must then write what `transform` writes with that model."""

import pytest

import lda_stage
from lda_stage import api
from tests.helpers import make_config, read_manifest, run_job, write_day


@pytest.mark.parametrize(
    ("settings", "expected_model"),
    [
        ({"fit__select": 2, "fit__holdout": {"share": 0.3}}, "new"),
        ({"fit__keep_within": 0.5, "fit__align": True}, "kept"),
    ],
    ids=["selected features", "reused model"],
)
def test_run_plans_once_and_transform_reuses_its_parts(settings, expected_model, monkeypatch):
    write_day(1, n_rows=2000, seed=0)
    run_job(**settings)
    write_day(2, n_rows=2000, seed=0)
    plans = []
    plan_job = api.plan_job

    def record_plan(*arguments, **options):
        plans.append(plan_job(*arguments, **options))
        return plans[-1]

    monkeypatch.setattr(api, "plan_job", record_plan)
    assert run_job(**settings).model == expected_model
    assert len(plans) == 1

    write_day(3, n_rows=2000, seed=0)
    lda_stage.transform(make_config(**settings))
    assert read_manifest()["tasks"] == {"total": 3, "accumulated": 0, "transformed": 1}
