"""The metrics of a run, and its files other than the parts: model, evaluation, sample, report and manifest."""

import sys
from copy import replace

import msgspec

from lda_stage.config import Config
from lda_stage.config.schema import redact_config
from lda_stage.features.batches import RowCounts
from lda_stage.fisher.comparison import compute_discordance, compute_score_moments
from lda_stage.fisher.moments import Moments
from lda_stage.model import Model
from lda_stage.output.manifest import Accuracy, Manifest, ModelComparison, RunMetrics, ScoreDrift, TaskCounts
from lda_stage.output.model_files import write_model
from lda_stage.output.runs import RunDirectory, encode_json, get_file_sizes
from lda_stage.steps.coverage import compute_coverage
from lda_stage.steps.evaluation_files import build_classification_metrics, write_evaluation
from lda_stage.steps.fit import FitStatistics
from lda_stage.steps.freshness import compute_data_key, compute_fit_key
from lda_stage.steps.input_checks import compute_unseen_fractions
from lda_stage.steps.plan import JobPlan
from lda_stage.steps.runner import PassResult
from lda_stage.steps.transform_pass import TransformResult
from lda_stage.version import FORMAT_VERSION, VERSION

_RECORDED_LIBRARIES = ("numpy", "scipy", "pyarrow", "polars", "dask")


def build_metrics(
    command: str, job: JobPlan, pass_1: PassResult[FitStatistics] | None, comparison: ModelComparison | None
) -> RunMetrics:
    """Return the metrics that are known before pass 2. `pass_1` is None if the model was given."""
    metrics = RunMetrics(
        command=command,
        source=job.scan.source_info,
        input=job.scan.input_summary,
        rows=RowCounts(),
        accuracy=Accuracy(),
        tasks=TaskCounts(len(job.tasks), 0, 0),
        reference=comparison,
        model="kept",
        missing=job.read_spec.missing,
    )
    if pass_1 is None:
        return metrics
    return replace(
        metrics,
        rows=pass_1.value.rows,
        tasks=replace(metrics.tasks, accumulated=pass_1.read_task_count),
        model="new",
        first_pass=pass_1.value.rows,
        missing_counts=dict(sorted(pass_1.value.missing_counts.items())),
    )


def add_transform_metrics(metrics: RunMetrics, pass_2: PassResult[TransformResult], model: Model) -> RunMetrics:
    """Return `metrics` with the row counts, accuracy and score drift of `pass_2`."""
    result = pass_2.value
    return replace(
        metrics,
        rows=replace(result.rows, fitted=metrics.rows.fitted),
        accuracy=Accuracy(result.evaluation.fitted.accuracy, result.evaluation.held_out.accuracy),
        classification=build_classification_metrics(result.evaluation),
        tasks=replace(metrics.tasks, transformed=pass_2.read_task_count),
        scores=_compute_score_drift(result.score_moments, model) if result.parts else None,
        missing_counts=dict(sorted(result.missing_counts.items())),
        unseen_counts=dict(sorted(result.unseen_counts.items())),
        unseen_fractions=compute_unseen_fractions(model, result.unseen_weights, result.score_moments.weight),
        unfitted_row_count=result.rows.fitted - metrics.first_pass.fitted if metrics.first_pass else 0,
    )


def _compute_score_drift(score_moments: Moments, model: Model) -> ScoreDrift:
    if not score_moments.weight:
        return ScoreDrift(1.0, None)
    drifts = compute_discordance(score_moments, compute_score_moments(model.discriminant, model.scatter))
    return ScoreDrift(float(drifts.max()), int(drifts.argmax()) + 1)


def record_run(
    run: RunDirectory,
    config: Config,
    job: JobPlan,
    model: Model,
    transform_result: TransformResult | None,
    metrics: RunMetrics,
    timings: dict[str, float],
) -> Manifest:
    """Write the remaining files of `run` durably, and return its manifest, which is written last."""
    parts = transform_result.parts if transform_result and not metrics.failures else ()
    coverage = compute_coverage(job, run, parts, config.input.path) if parts else None
    write_model(model, run.path, run.temporary_directory)
    if transform_result:
        write_evaluation(run, model, transform_result.evaluation)
    if config.output.report:
        from lda_stage.report.artifacts import read_artifacts
        from lda_stage.report.page import render_page

        run.write_file("report.html", render_page(read_artifacts(run.path, model, metrics)).encode())
    if parts:
        run.write_file("data/_SUCCESS", b"")

    file_sizes = get_file_sizes(run.path)
    for part in parts:
        actual_size = file_sizes.pop(part.path, None)
        if actual_size != part.bytes:
            problem = "is missing" if actual_size is None else f"has {actual_size:,} bytes"
            raise FileNotFoundError(f"{run.path / part.path} {problem}, but was written with {part.bytes:,} bytes")
    library_versions = {name: sys.modules[name].__version__ for name in _RECORDED_LIBRARIES if name in sys.modules}
    manifest = Manifest(
        **msgspec.structs.asdict(metrics),
        format_version=FORMAT_VERSION,
        run=run.id,
        model_id=model.model_id,
        timings=timings,
        fit_key=compute_fit_key(metrics.input, config) if metrics.first_pass else None,
        data_key=compute_data_key(metrics.input, config, model.model_id) if job.writes_parts else None,
        versions={"lda-stage": VERSION, "python": sys.version.split()[0]} | library_versions,
        config=redact_config(config),
        files=file_sizes,
        parts=parts,
        coverage=coverage,
    )
    run.write_file("manifest.json", encode_json(msgspec.to_builtins(manifest)))
    run.sync_directories([*file_sizes, *(part.path for part in parts)])
    return manifest
