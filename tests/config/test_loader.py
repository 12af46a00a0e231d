"""Loading of config files: YAML variants, error messages, overrides and the JSON schema."""

import json
import time
from pathlib import Path

import jsonschema
import pytest
import yaml

from lda_stage import ConfigError
from lda_stage.cli.main import main
from lda_stage.config import load_config
from lda_stage.filesystem import parse_path
from tests.helpers import ROOT

VALID_YAML = """\
input:
  path: data
  label: species
  features: ["x*", 花弁]
fit:
  priors: equal
  shrinkage: 0.001
  center: false
output:
  path: out
"""


def load_yaml(document, *overrides):
    Path("job.yaml").write_bytes(document if isinstance(document, bytes) else document.encode())
    return load_config("job.yaml", overrides)


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + VALID_YAML,
        VALID_YAML.replace("\n", "\r\n"),
        VALID_YAML.encode("utf-16"),
        "---\n" + VALID_YAML + "checks:\ncompute: {}\n...\n",
        VALID_YAML.replace("equal", "Equal").replace("false", "No"),
        VALID_YAML.replace("0.001", "1e-3"),
        VALID_YAML.replace("0.001", "'.001'").replace("false", '"FALSE"').replace("species", "'species'"),
        VALID_YAML.replace(": data", ":\tdata \t # a comment"),
        VALID_YAML.replace('["x*", 花弁]', "\n  - x*\n  - 花弁"),
        VALID_YAML.replace("  center", "  components: null\n  where:\n  center"),
        "{input: {path: [data], label: species, features: [x*, 花弁,]}, output: {path: out},\n"
        " fit: {priors: equal, shrinkage: 0.001, center: off}}",
    ],
)
def test_equivalent_yaml_gives_same_config(variant):
    assert load_yaml(variant) == load_yaml(VALID_YAML)


def test_column_names_are_not_parsed_as_yaml_scalars():
    names = ["no", "on", "2024", "010", "1.10", "2026-01-01", "1e3"]
    config = load_yaml(VALID_YAML.replace('"x*", 花弁', ", ".join(names)).replace("species", "no"))
    assert (config.input.features, config.input.label) == (tuple(names), "no")


@pytest.mark.parametrize(
    ("old_substring", "new_substring", "substrings"),
    [
        ("  label", "  lable", ["line 3", "'input.lable'", "'label'"]),
        ("fit:", "Fit:", ["line 5", "'fit'"]),
        ("  center", "center", ["line 8", "fit.center"]),
        ("  center: false", "  priors: equal", ["line 8", "repeated", "line 6"]),
        ("  label", "\tlabel", ["line 3", "tab"]),
        ('["x*", 花弁]', "*_mean", ["line 4", "quotes"]),
        ('["x*", 花弁]', "*", ["line 4", "quotes"]),
        ("label: ", "label:", ["line 4", "is missing a space"]),
        ("label: ", "label:\u00a0", ["no-break space"]),
        ("input:", "```yaml\ninput:", ["line 1", "fence"]),
        ("  center: false", "  holdout:\n  share: 0.2", ["line 9", "fit.holdout.share"]),
        ("path: out", "path:out", ["line 9", "space after the colon"]),
        ("0.001", "0,001", ["line 7", "fit.shrinkage", "'0,001'"]),
        ("0.001", "nan", ["line 7", "auto"]),
        ("equal", "{a: 0.5, b: 0.9}", ["line 6", "that sum to 1"]),
        ("false", "maybe", ["line 8", "true or false"]),
        ("  path: out", "  prefix: z", ["output.path is required"]),
        ("  label: species\n", "", ["input.label is required"]),
        ("  center: false", "  components: 2.5", ["an integer"]),
        ("  center: false", "  holdout: {by: id}", ["fit.holdout.share is required"]),
        ("  center: false", "  holdout: 0.2", ["share, by"]),
        ("  center: false", "  components: 2\n  explained: 0.9", ["Set only one"]),
        ("  center: false", "  align: true\n  scaling: unit", ["fit.align"]),
        ("  center: false", "  where: ! a = 1", ["line 8", "quotes"]),
        ("output:", "---\noutput:", ["line 10", "second YAML document"]),
        ("data", "${NOT_SET}/x", ["line 2", "NOT_SET"]),
    ],
)
def test_error_names_cause_and_line(old_substring, new_substring, substrings):
    with pytest.raises(ConfigError) as exc_info:
        load_yaml(VALID_YAML.replace(old_substring, new_substring))
    for substring in substrings:
        assert substring in str(exc_info.value)


def test_unsupported_encoding_is_named():
    with pytest.raises(ConfigError, match=r"line 4.*UTF-8"):
        load_yaml(VALID_YAML.replace("花弁", "größe").encode("cp1252"))


def test_environment_values_are_not_parsed_as_yaml(monkeypatch):
    monkeypatch.setenv("NAME", "[a, b]: ${N} # c")
    monkeypatch.setenv("N", "3")
    document = VALID_YAML.replace("species", "${NAME}").replace("center: false", "components: ${N}")
    config = load_yaml(document.replace("data", "${UNSET:-d}/$${N}"))
    assert (config.input.label, config.fit.components, config.input.path) == ("[a, b]: ${N} # c", 3, ("d/${N}",))


def test_tilde_expands_to_home_directory():
    assert parse_path("~/data").location == str(Path.home() / "data")


def test_overrides_are_parsed_and_validated():
    config = load_yaml(
        VALID_YAML,
        "fit.components=3",
        "fit.shrinkage=null",
        "input.features=[a, 010]",
        "input.where=\"a b\" = 'x: #y'",
        "fit.holdout.share=.2",
        "fit.holdout.by=id",
        "compute.memory=1.5 GiB",
    )
    assert (config.fit.components, config.fit.shrinkage, config.fit.holdout.share) == (3, 0, 0.2)
    assert (config.input.features, config.input.where) == (("a", "010"), "\"a b\" = 'x: #y'")
    assert config.compute.memory_bytes == 3 << 29
    with pytest.raises(ConfigError, match=r"--set fit.component: .*'components'"):
        load_yaml(VALID_YAML, "fit.component=3")
    with pytest.raises(ConfigError, match="KEY=VALUE"):
        load_yaml(VALID_YAML, "fit.components")


def test_storage_options_are_typed_and_support_anchors():
    options = "  storage_options: &s3 {anon: false, secret: 12345, config_kwargs: {read_timeout: 5}}\nfit:"
    config = load_yaml(VALID_YAML.replace("fit:", options) + "  storage_options: {<<: *s3, anon: true}\n")
    assert config.input.storage_options == {"anon": False, "secret": "12345", "config_kwargs": {"read_timeout": 5}}
    assert config.output.storage_options == config.input.storage_options | {"anon": True}


EXPONENTIAL_ALIASES = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(30))


@pytest.mark.parametrize(
    ("document", "limit"),
    [
        (VALID_YAML + "#" * (1 << 20), "1 MiB"),
        (EXPONENTIAL_ALIASES, "1 MiB"),
        ("[" * 500_000, "nest"),
        ("a: &a [*a]", "alias"),
    ],
    ids=["long", "aliases", "deep", "loop"],
)
def test_config_above_limits_is_rejected_before_expansion(document, limit):
    start_time = time.process_time()
    with pytest.raises(ConfigError, match=limit):
        load_yaml(document)
    assert time.process_time() - start_time < 10  # This bound only detects exponential time.


@pytest.mark.parametrize(
    ("size_string", "n_bytes"), [("4GiB", 4 << 30), ("500 MB", 500e6), ("2G", 2e9), ("1.5GIB", 3 << 29), ("900", 900)]
)
def test_memory_size_is_parsed(size_string, n_bytes):
    assert load_yaml(VALID_YAML, f"compute.memory={size_string}").compute.memory_bytes == n_bytes


@pytest.mark.parametrize(
    ("override", "expected_pattern"),
    [
        ("compute.memory=0GB", "a size"),
        ("compute.scheduler=local", "threads or processes"),
        ("compute.workers=0", "at least 1"),
        ("output.dtype=float16", "float32 or float64"),
        ("input.exclude=[a, null]", "a list of names"),
        ("input.label=[a]", "a single string"),
        ("fit.priors={a: 1, b: 0}", "above 0"),
        ("input.storage_options=hunter2", "fsspec options.$"),
    ],
)
def test_invalid_value_error_states_expected_value(override, expected_pattern):
    with pytest.raises(ConfigError, match=f"must be .*{expected_pattern}"):
        load_yaml(VALID_YAML, override)


def test_published_schema_is_current_and_agrees_with_loader(capsys):
    schema = json.loads((ROOT / "docs/config.schema.json").read_text())
    assert main(["schema"]) == 0
    assert schema == json.loads(capsys.readouterr().out)
    for document in (VALID_YAML + "checks:\n", *(path.read_text() for path in (ROOT / "configs").glob("*.yaml"))):
        jsonschema.validate(yaml.safe_load(document), schema)
    for old_substring, new_substring in [
        ("label", "lable"),
        ("equal", "even"),
        ("0.001", "2"),
        ("  path: out", "  prefix: z"),
    ]:
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(yaml.safe_load(VALID_YAML.replace(old_substring, new_substring)), schema)
