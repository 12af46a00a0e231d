"""The importances and fitted curves of a model with a basis, in model.json, `show` and the report."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import lda_stage
from lda_stage.cli.main import main
from tests import helpers

SETTINGS = {"input__features": ["x*", "vector"], "input__categorical": "kind", "input__missing": "mean"}


def make_rows(n_rows=1500):
    generator = np.random.default_rng(0)
    nonlinear_feature, noise_feature, constant_feature = (
        generator.standard_normal(n_rows),
        generator.random(n_rows),
        np.ones(n_rows),
    )
    kind = generator.choice(["<a>", "b", "c"], n_rows)
    label = nonlinear_feature**2 + (kind == "b") + 0.3 * generator.standard_normal(n_rows) > 1.2
    nonlinear_feature[::20] = np.nan
    vector = list(generator.standard_normal((n_rows, 2)))
    columns = {
        "x_noise": noise_feature,
        "x_curved": nonlinear_feature,
        "x_constant": constant_feature,
        "kind": kind,
        "vector": vector,
    }
    return pa.table({"id": np.arange(n_rows), "label": label} | columns)


def test_curves_of_a_spline_sum_to_its_scores():
    rows = make_rows()
    model = helpers.fit_model(rows, **SETTINGS | {"input__features": "x*"}, fit__basis="spline")
    effects = model.diagnostics["effects"]
    contributions = []
    for effect in effects[:3]:
        values = rows[effect["feature"]].to_numpy()
        curve = np.array(effect["effects"])[:, 0]
        if "categories" in effect:
            contributions.append(curve[[effect["categories"].index(value) for value in values]])
        else:
            missing_effect = effect.get("missing_effect", [0])[0]
            contributions.append(np.nan_to_num(np.interp(values, effect["knots"], curve), nan=missing_effect))

    assert [effect["feature"] for effect in effects] == ["x_curved", "kind", "x_noise", "x_constant"]
    np.testing.assert_allclose(np.sum(contributions, axis=0), model.transform(rows)[:, 0], atol=1e-9)
    variances = np.var(contributions, axis=1)
    np.testing.assert_allclose([effect["importance"] for effect in effects], [*variances / variances.sum(), 0], 1e-6)


@pytest.mark.parametrize("basis", ["spline", "rbf"])
def test_show_and_report_name_only_input_columns(basis, capsys):
    helpers.write_parquet(make_rows())
    helpers.run_job(**SETTINGS, fit__basis=basis, fit__centers=16, output__report=True)
    lda_stage.save(lda_stage.load("out"), "saved")
    main(["show", "saved"])
    page = Path("out/current/report.html").read_text()
    for text in (" ".join(capsys.readouterr().out.split()), page):
        assert "ramp(" not in text
        assert "kernel(" not in text
        assert "no p-values, because the basis" in text
        assert "A curve is the amount" in text
    assert 'aria-label="contribution against x_curved"' in page
    assert "<a>" not in page
