"""Detection of a published run that equals what a command would publish.

Each `find_up_to_date_*` function returns the manifest of that run, with the metrics that the command would compute,
or None. A run that fails the configured checks is not up to date, because running the command explains the failure.
"""

from copy import replace

from lda_stage.config import Config
from lda_stage.model import Model
from lda_stage.output.cache import compute_cache_key
from lda_stage.output.directory import OutputDirectory
from lda_stage.output.manifest import InputSummary, Manifest, read_intact_manifest
from lda_stage.output.model_files import read_model
from lda_stage.output.runs import RunDirectory
from lda_stage.steps import checks
from lda_stage.steps.reference import compare_models, depends_on_reference, load_reference, uses_reference_in_fit


def compute_fit_key(input_summary: InputSummary, config: Config) -> str:
    """Return a key of the inputs of a fit.

    Paths, versions and predicates affect it only through the rows that they select.
    """
    input_config = replace(config.input, path=(), table=None, version=None, where=None)
    input_config = replace(input_config, missing=input_config.missing or "error")
    fit_config = replace(config.fit, where=None)
    return compute_cache_key(input_summary.fingerprint, input_config, fit_config, config.output.keep)


def compute_data_key(input_summary: InputSummary, config: Config, model_id: str) -> str:
    """Return a key of the inputs that determine the parts written with the model `model_id`."""
    settings = config.input.label, config.input.weight, config.input.missing, config.fit.holdout, config.fit.precision
    output_config = replace(config.output, path="", keep_runs=0, cache=None)
    return compute_cache_key(input_summary.fingerprint, settings, output_config, model_id)


def find_up_to_date_run(input_summary: InputSummary, config: Config, output: OutputDirectory) -> Manifest | None:
    current_manifest = _read_run_manifest(output, output.state.current)
    is_same_run = output.state.fitted == output.state.current
    fitted_manifest = current_manifest if is_same_run else _read_run_manifest(output, output.state.fitted)
    if not fitted_manifest or not _is_fit_current(fitted_manifest, input_summary, config, output):
        return None
    if not current_manifest or current_manifest.data_key != compute_data_key(
        input_summary, config, fitted_manifest.model_id
    ):
        return None
    if not _is_validated(current_manifest, config):
        return None
    rows = replace(current_manifest.rows, fitted=fitted_manifest.rows.fitted)
    manifest = replace(
        current_manifest,
        rows=rows,
        model=fitted_manifest.model,
        reference=fitted_manifest.reference,
        first_pass=fitted_manifest.first_pass,
    )
    manifest = _update_fit_comparison(manifest, config, output)
    return None if checks.find_run_failures(config, manifest) else manifest


def find_up_to_date_fit(input_summary: InputSummary, config: Config, output: OutputDirectory) -> Manifest | None:
    fitted_manifest = _read_run_manifest(output, output.state.fitted)
    if not fitted_manifest or not _is_fit_current(fitted_manifest, input_summary, config, output):
        return None
    is_report_missing = config.output.report and "report.html" not in fitted_manifest.files
    is_accuracy_missing = checks.get_metric_limits(config.checks) and "evaluation.json" not in fitted_manifest.files
    if is_report_missing or is_accuracy_missing:
        return None
    manifest = _update_fit_comparison(fitted_manifest, config, output)
    return None if checks.find_fit_failures(config, manifest) else manifest


def find_up_to_date_transform(
    input_summary: InputSummary, config: Config, output: OutputDirectory, model: Model
) -> Manifest | None:
    current_manifest = _read_run_manifest(output, output.state.current)
    if not current_manifest or not current_manifest.scores:
        return None
    if current_manifest.data_key != compute_data_key(input_summary, config, model.model_id):
        return None
    if not _is_validated(current_manifest, config, has_baseline=model.partition_baseline is not None):
        return None
    manifest = _update_comparison(replace(current_manifest, model="kept"), config, output)
    return None if checks.find_transform_failures(config, manifest) else manifest


def _read_run_manifest(output: OutputDirectory, run_id: str | None) -> Manifest | None:
    return read_intact_manifest(RunDirectory(output.path, run_id).path) if run_id else None


def _is_fit_current(
    fitted_manifest: Manifest, input_summary: InputSummary, config: Config, output: OutputDirectory
) -> bool:
    if fitted_manifest.fit_key != compute_fit_key(input_summary, config) or not _is_validated(fitted_manifest, config):
        return False
    return not _has_new_reference(fitted_manifest, config, output)


def _is_validated(manifest: Manifest, config: Config, has_baseline: bool = False) -> bool:
    """Return whether checks.validate_partitions requires no update. `has_baseline` refers to the model to apply."""
    if not config.checks.validate_partitions:
        return True
    return manifest.validation is not None and not (has_baseline and manifest.validation.baseline == "none")


def _has_new_reference(fitted_manifest: Manifest, config: Config, output: OutputDirectory) -> bool:
    """Return whether fit.reference names a different model than when `fitted_manifest` was published.

    The default reference is the last fit itself, which never requires another fit.
    """
    if not (config.fit.reference and uses_reference_in_fit(config)):
        return False
    reference = load_reference(config, output)
    previous_reference_id = fitted_manifest.reference and fitted_manifest.reference.model_id
    return reference is not None and reference.model_id not in (fitted_manifest.model_id, previous_reference_id)


def _update_fit_comparison(manifest: Manifest, config: Config, output: OutputDirectory) -> Manifest:
    """Update the comparison unless the model was reused: it then describes a new fit that was not stored."""
    return manifest if manifest.model == "kept" else _update_comparison(manifest, config, output)


def _update_comparison(manifest: Manifest, config: Config, output: OutputDirectory) -> Manifest:
    """Compare the model of `manifest` with the current reference, so that the checks agree with a forced run."""
    if not depends_on_reference(config):
        return manifest
    model = read_model(RunDirectory(output.path, manifest.run).path)
    comparison = compare_models(model, load_reference(config, output), config)
    return replace(manifest, reference=comparison)
