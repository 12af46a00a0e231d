"""Test that the manual matches the product and that its examples run."""

import re
from dataclasses import MISSING
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from lda_stage.cli.main import build_parser
from lda_stage.config.schema import iterate_keys
from lda_stage.config.values import parse_value
from tests.export.exported_table import read_exported_rows
from tests.helpers import (
    ROOT,
    make_blobs,
    make_table,
    read_output,
    run_cli,
    write_parquet,
)
from tests.project.helpers import extract_code_blocks, run_shell

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_config_reference_lists_every_key_with_default():
    documented_values = dict(
        re.findall(r"^\| `([\w.]+)` \| ?`?([\w.]*)`? \|", (ROOT / "docs/config.md").read_text(), re.MULTILINE)
    )
    assert list(documented_values) == [name for name, _ in iterate_keys()]
    for name, field in iterate_keys():
        if documented_values[name]:
            assert parse_value(field, documented_values[name], name) == field.default
        else:
            assert field.default in (None, MISSING, "", ())


def test_every_command_is_documented():
    commands = re.findall(r"^    (\w+)", build_parser().format_help(), re.MULTILINE)
    assert re.findall(r"^\| `lda-stage (\w+)", (ROOT / "docs/commands.md").read_text(), re.MULTILINE) == commands


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert re.search(rf"^#+ {anchor.replace('-', '.')}$", target.read_text(), re.MULTILINE | re.IGNORECASE)


def test_documented_examples_run():
    rows = make_table(*make_blobs(), country=["DE"] * 300, **{"basket size": np.arange(300) % 5})
    write_parquet(rows.rename_columns({"label": "segment"}), "data/events/day=2026-12-01/part.parquet")
    write_parquet(rows.drop_columns("label")[:7], "data/new/part.parquet")
    Path("job.yaml").write_text(extract_code_blocks("README.md", "yaml")[0])
    assert (
        run_cli("run", "job.yaml", "--set", f"input.where={extract_code_blocks('docs/input.md', 'sql')[0]}").returncode
        == 0
    )
    assert len(read_output("build/lda/current")) == 240
    assert "Spectrum" in run_shell(extract_code_blocks("README.md", "sh")[1])
    assert len(read_output("build/new/current")) == 7
    assert "`lake`.`events`" in run_shell(extract_code_blocks("docs/sql.md", "sh")[0])
    assert "Best:" in run_shell(extract_code_blocks("docs/tuning.md", "sh")[0])
    run_shell("".join(extract_code_blocks("docs/export.md", "sh")))
    assert len(read_exported_rows("tables/scores")) == len(read_exported_rows("tables/lake")) == 300
    namespace = {}
    exec(
        "\n".join(extract_code_blocks("README.md", "python") + extract_code_blocks("docs/python.md", "python")),
        namespace,
    )
    np.testing.assert_allclose(namespace["published"].transform(namespace["rows"]), namespace["scores"])


def parse_percentages(text):
    return [float(value) for value in re.findall(r"([\d.]+)%", text)]


def test_tutorial_runs_and_prints_documented_output(project_directory, capsys):
    page = "docs/tutorial.md"
    namespace = {}
    stdout = ""
    assert extract_code_blocks(page, "yaml")[0] in Path("configs/digits.yaml").read_text()
    assert extract_code_blocks(page, "yaml")[1] in Path("configs/cancellations.yaml").read_text()
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if language == "sh":
            stdout = run_shell(code)
            is_shell_output = True
        elif language == "python":
            with threadpool_limits(1):
                exec(code, namespace)
            stdout = capsys.readouterr().out
            is_shell_output = False
        elif language == "text" and is_shell_output:
            assert set(code.splitlines()) <= set(stdout.splitlines()), stdout
        elif language == "text":  # On another processor, scikit-learn's optimizer can classify a row differently.
            assert parse_percentages(stdout) == pytest.approx(parse_percentages(code), abs=1)
    assert len(namespace["new"]) == 200
