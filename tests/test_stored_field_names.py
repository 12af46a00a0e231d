"""The serialized name of every stored field. A renamed field with a default would silently decode as that default."""

import json
from pathlib import Path

import msgspec
import numpy as np
import pyarrow.parquet as pq
import pytest

import lda_stage
from lda_stage.cli.main import main
from lda_stage.export.delta_provenance import ProvenanceRecord
from lda_stage.export.journal import Journal
from lda_stage.output.manifest import Manifest
from lda_stage.output.model_schema import StoredFeatureSchema
from lda_stage.output.row_predicate import ROW_PREDICATE_KEY, RowPredicate
from lda_stage.output.state import State
from tests.helpers import ROOT, run_job, write_day

STORED_DIRECTORY = ROOT / "tests/stored"

# Each schema maps the dotted path of a JSON object to its keys.
ROW_COUNT_KEYS = "read fitted held_out unlabelled incomplete written"
MANIFEST_SCHEMA = {
    "": "verb source input rows accuracy tasks reference model first_pass scores failures missing gaps unseen unfitted "
    "format_version run model_id timings fit_key data_key versions config files parts coverage metrics "
    "unseen_fractions validation",
    ".source": "format version",
    ".input": "fingerprint files bytes partitions",
    ".rows": ROW_COUNT_KEYS,
    ".accuracy": "fitted held_out",
    ".metrics": "fitted held_out",
    ".tasks": "total accumulated transformed",
    ".reference": "model_id drift could_align classes_added classes_removed axis changed_share",
    ".first_pass": ROW_COUNT_KEYS,
    ".unseen_fractions": "scored fitted",
    ".validation": "baseline partitions accepted",
    ".validation.partitions": "partition status sample_size deviations",
    ".validation.partitions.deviations": "statistic column value baseline_minimum baseline_maximum score",
    ".scores": "drift axis",
    ".parts": "path rows bytes modified origin",
    ".coverage": "empty cut key_types input_patterns excluded",
    ".coverage.input_patterns": "root glob",
}
STATE_SCHEMA = {"": "format_version current fitted history", ".history": "run verb current fitted undone"}
SOURCE_KEYS = "name type time_zone is_partition_key inferred_sql_type path"
FEATURE_SCHEMA = {
    "": "features categorical",
    ".features": "name length path is_bool chosen derivation",
    ".categorical": "name kind path values has_rest is_bytes chosen is_partition_key derivation",
    ".features.derivation": "sql sources",
    ".features.derivation.sources": SOURCE_KEYS,
    ".categorical.derivation": "sql sources",
    ".categorical.derivation.sources": SOURCE_KEYS,
}
PREDICATE_SCHEMA = {
    "": "partition terms input_files",
    ".terms": "test side value is_time",
    ".input_files": "path fingerprint",
}
JOURNAL_SCHEMA = {"": "parts is_whole version writer"}
PROVENANCE_SCHEMA = {"": "version columns groups", ".groups": "paths scopes"}

MODEL_KEYS = (
    "format_version model_id label eigenvalues explained_variance_ratio within_sd settings missing fill features "
    "columns categorical offered diagnostics positive_index"
)
DIAGNOSTICS_KEYS = (
    "eigenvalues share cumulative_share canonical_correlations rank shrinkage tests_do_not_hold tests axis_tests "
    "standardized structure feature_tests steps warnings"
)
SETTINGS_KEYS = (
    "where holdout select components explained shrinkage priors pooling scaling center reference align keep_within"
)


def prefix_schema(prefix, schema):
    return {prefix + path: keys for path, keys in schema.items()}


def collect_serialized_names(type_info, path=""):
    """Return the serialized field names of every record type within `type_info`, by dotted path."""
    names = {}
    if hasattr(type_info, "fields"):
        names[path] = {field.encode_name for field in type_info.fields}
        for field in type_info.fields:
            names |= collect_serialized_names(field.type, f"{path}.{field.encode_name}")
    item_types = [getattr(type_info, name) for name in ("item_type", "value_type") if hasattr(type_info, name)]
    for nested_type in [*item_types, *getattr(type_info, "types", ())]:
        names |= collect_serialized_names(nested_type, path)
    return names


def assert_document_contains(actual, expected, path=""):
    """Assert that `actual` has every key and value of `expected`. It may have keys that a later release added."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), path
        for key, value in expected.items():
            assert_document_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_document_contains(actual_item, expected_item, path)
    else:
        assert actual == expected, path


def assert_lossless_decoding(data, stored_type):
    encoded_json = msgspec.json.encode(msgspec.json.decode(data, type=stored_type))
    assert_document_contains(json.loads(encoded_json), json.loads(data))


def read_json(path):
    return json.loads(Path(path).read_bytes())


def list_stored_files(pattern):
    paths = sorted(STORED_DIRECTORY.rglob(pattern))
    assert paths
    return paths


@pytest.mark.parametrize(
    ("stored_type", "schema"),
    [
        (Manifest, MANIFEST_SCHEMA | prefix_schema(".coverage.cut", PREDICATE_SCHEMA)),
        (State, STATE_SCHEMA),
        (StoredFeatureSchema, FEATURE_SCHEMA),
        (RowPredicate, PREDICATE_SCHEMA),
        (Journal, JOURNAL_SCHEMA),
        (ProvenanceRecord, PROVENANCE_SCHEMA | prefix_schema(".groups.scopes", PREDICATE_SCHEMA)),
    ],
)
def test_serialized_field_names_are_unchanged(stored_type, schema):
    expected = {path: set(keys.split()) for path, keys in schema.items()}
    assert collect_serialized_names(msgspec.inspect.type_info(stored_type)) == expected


@pytest.mark.parametrize(("file_name", "stored_type"), [("manifest.json", Manifest), ("state.json", State)])
def test_stored_json_files_decode_losslessly(file_name, stored_type):
    for path in list_stored_files(file_name):
        assert_lossless_decoding(path.read_bytes(), stored_type)


def test_stored_part_predicates_decode_losslessly():
    for path in list_stored_files("*format-2*/**/part-*.parquet"):
        assert_lossless_decoding(pq.read_metadata(path).metadata[ROW_PREDICATE_KEY], RowPredicate)


def test_stored_models_are_saved_again_losslessly():
    for stored_path in list_stored_files("model.json"):
        lda_stage.save(lda_stage.load(stored_path.parent), "saved", statistics=True)
        expected = read_json(stored_path)
        del expected["format_version"]  # `save` writes the current format
        assert_document_contains(read_json("saved/model.json"), expected)
        with (
            np.load("saved/statistics.npz") as saved_archive,
            np.load(stored_path.parent / "statistics.npz") as stored_archive,
        ):
            np.testing.assert_equal(dict(saved_archive), dict(stored_archive))
        for file_name in ("projection.parquet", "classes.parquet"):
            assert pq.read_table(f"saved/{file_name}") == pq.read_table(stored_path.parent / file_name)


def test_new_run_writes_the_released_key_names():
    write_day(1)
    run_directory = Path(run_job(fit__holdout={"share": 0.2}, fit__select=2, output__report=True).path)

    description = read_json(run_directory / "model.json")
    assert description.keys() == set(MODEL_KEYS.split())
    assert description["diagnostics"].keys() >= set(DIAGNOSTICS_KEYS.split())
    assert description["settings"].keys() >= set(SETTINGS_KEYS.split())
    assert description["settings"]["holdout"].keys() == {"share", "by"}

    evaluation = read_json(run_directory / "evaluation.json")
    assert evaluation.keys() == {"fitted_share", "pca", "matrix_classes", "positive_index", "fitted", "held_out"}
    assert (
        evaluation["fitted"].keys()
        == evaluation["held_out"].keys()
        == {"rows", "correct", "matrix", "precision", "recall"}
    )

    with np.load(run_directory / "statistics.npz") as arrays:
        assert set(arrays) == {"counts", "means", "within", "between", "total"}
    (part_path,) = run_directory.rglob("part-*.parquet")
    assert pq.read_metadata(part_path).metadata.keys() >= {b"lda_stage.scope", b"lda_stage.model_id"}


def test_delta_export_writes_the_released_key_names():
    write_day(1)
    run_job()
    assert main(["export", "out", "table", "--format", "delta"]) == 0

    actions = {}
    for line in Path(f"table/_delta_log/{0:020}.json").read_text().splitlines():
        actions |= json.loads(line)
    assert actions["metaData"]["configuration"].keys() == {"lda_stage.model_id"}
    assert actions["txn"]["appId"] == "lda-stage.provenance"
    record = read_json(f"table/_lda_stage_provenance/record-{actions['txn']['version']:016x}.json")
    assert record.keys() == {"version", "columns", "groups"}
