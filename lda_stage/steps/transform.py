"""The transform step: configure pass 2 for a model, run it, and verify its row counts."""

import logging
from dataclasses import replace

import numpy as np
import pyarrow as pa

from lda_stage.arrow.column_metadata import ColumnMetadata
from lda_stage.config import Config
from lda_stage.errors import DataError
from lda_stage.executor import Executor
from lda_stage.features.batches import RowCounts
from lda_stage.features.read_spec import ReadSpec
from lda_stage.fisher.comparison import compute_principal_components
from lda_stage.fisher.error_bound import enable_float32_projection
from lda_stage.fisher.sample import compute_class_quotas, select_highlighted_classes
from lda_stage.model import Model
from lda_stage.output.runs import RunDirectory
from lda_stage.steps.evaluation import EvaluationSpec, compute_classified_fraction
from lda_stage.steps.output_columns import PartFormat, build_part_format
from lda_stage.steps.paths import get_cache_directory
from lda_stage.steps.plan import JobPlan
from lda_stage.steps.runner import PassResult, run_pass
from lda_stage.steps.transform_pass import TransformPass, TransformResult

log = logging.getLogger(__name__)

PAIR_PLOT_FEATURES = 4


def require_unique_column_names(job: JobPlan, config: Config) -> None:
    """Reject duplicate output column names before pass 1, for the components that are known to exist."""
    n_components = min((config.fit.components or 1) + config.fit.extra_components, job.read_spec.n_features)
    has_positive_class = config.input.positive is not None
    build_part_format(job.passthrough_schema, job.partition_keys, config, n_components, pa.null(), has_positive_class)


def score_rows(
    job: JobPlan,
    config: Config,
    executor: Executor,
    model: Model,
    run: RunDirectory,
    pass_1_rows: RowCounts | None,
    force: bool,
) -> PassResult[TransformResult]:
    """Score and evaluate the rows with `model`, and write the parts to `run` if `job.writes_parts`.

    `pass_1_rows` are the row counts that pass 2 must agree with, or None if pass 1 did not run.
    """
    transform_pass = TransformPass(
        part_format=_build_model_part_format(job, config, model) if job.writes_parts else None,
        read_spec=_build_read_spec(job, model),
        classes=model.labels,
        evaluation_spec=_build_evaluation_spec(job, config, model),
        output_location=run.output.location,
        run=run,
        title="transform" if job.writes_parts else "evaluate",
        reader=job.reader,
    )
    job.reader.begin_pass_2()
    # The tasks run in reverse order: if the input exceeds memory, the page cache contains what pass 1 read last.
    pass_2 = run_pass(transform_pass, job.tasks[::-1], executor, get_cache_directory(config, "receipts"), force)
    result = replace(pass_2.value, parts=pass_2.value.parts[::-1])
    _verify_row_counts(job, config, result, pass_1_rows)
    return replace(pass_2, value=result)


def get_fill_values(model: Model) -> np.ndarray:
    """Return the values that replace missing features, with shape (n_features,)."""
    return model.scatter.mean if model.fill_values is None else model.fill_values


def _build_model_part_format(job: JobPlan, config: Config, model: Model) -> PartFormat:
    passthrough_schema = job.passthrough_schema
    label_type = model.labels.type
    part_format = build_part_format(
        passthrough_schema, job.partition_keys, config, model.n_components, label_type, model.positive_index is not None
    )
    column_metadata = dict(job.column_metadata)
    if config.output.predict:
        if model.label in model.class_names:
            class_label = {"names": list(model.class_names[model.label]), "_type": "ClassLabel"}
            column_metadata["prediction"] = ColumnMetadata(huggingface=class_label)
        elif model.label in column_metadata and passthrough_schema.field(model.label).type == label_type:
            # Without the label's Parquet annotations, an INT96 label would not equal its prediction in Spark.
            column_metadata["prediction"] = ColumnMetadata(column_metadata[model.label].parquet)
    schema = part_format.schema.with_metadata({"lda_stage.model_id": model.model_id})
    return replace(part_format, schema=schema, column_metadata=column_metadata)


def _build_read_spec(job: JobPlan, model: Model) -> ReadSpec:
    label = job.read_spec.label
    is_fractional_decimal = label and pa.types.is_decimal(label.type) and label.type.scale > 0
    if label and is_fractional_decimal and not pa.types.is_decimal(model.labels.type):
        label = replace(label, type=pa.float64())  # the type in which the labels of the model were read
    return replace(
        job.read_spec,
        label=label,
        fill_values=None if model.basis else get_fill_values(model),
        basis=model.basis,
        categorical=model.categorical,
        declared_columns=job.read_spec.declared_columns + job.passthrough_columns,
    )


def _build_evaluation_spec(job: JobPlan, config: Config, model: Model) -> EvaluationSpec:
    class_counts = model.scatter.counts
    plot_column_names: tuple[str, ...] = ()
    plot_projection = np.zeros((len(model.features), 0))
    if config.output.report:
        plot_column_names, plot_projection = _build_plot_projection(model)

    fitted_fraction = 1.0
    if not (job.writes_parts and config.output.predict):  # otherwise every row is classified anyway
        n_rows = sum(task.n_live_rows for task in job.tasks)
        fitted_fraction = compute_classified_fraction(model.discriminant, n_rows, float(class_counts.sum()))

    discriminant = model.numeric_discriminant
    if job.writes_parts and config.output.dtype == "float32" and config.fit.precision == "auto" and not model.basis:
        discriminant = enable_float32_projection(discriminant, model.scatter)
    return EvaluationSpec(
        scorer=replace(model.scorer, discriminant=discriminant),
        class_counts=class_counts,
        positive_index=model.positive_index,
        sample_quotas=compute_class_quotas(class_counts, select_highlighted_classes(model.discriminant, class_counts)),
        fitted_fraction=fitted_fraction,
        plot_column_names=plot_column_names,
        plot_projection=plot_projection[: job.read_spec.n_numeric],
        plot_lookups=model.build_lookups(plot_projection, np.zeros(len(plot_projection))),
    )


def _build_plot_projection(model: Model) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the names and the projection, with shape (n_features, n_plot_columns), of the report's other plots.

    The plot columns are two principal components and the highest-ranked features.
    """
    ranking = model.feature_ranking
    retained_indices = model.retained_indices
    if model.basis:  # The plots show the input features, including those that ramps replace.
        retained_indices = np.flatnonzero(model.scatter.total.diagonal()[: len(ranking)] > 0)
    top_indices = ranking[np.isin(ranking, retained_indices)][:PAIR_PLOT_FEATURES]
    principal_components = compute_principal_components(model.scatter, retained_indices, min(2, len(retained_indices)))
    names = [f"pc{i + 1}" for i in range(principal_components.shape[1])]
    names += [f"feature:{model.features[j]}" for j in top_indices]
    unit_vectors = np.arange(len(model.features))[:, None] == top_indices
    return tuple(names), np.hstack([principal_components, unit_vectors])


def _verify_row_counts(job: JobPlan, config: Config, result: TransformResult, pass_1_rows: RowCounts | None) -> None:
    """Raise `AssertionError` if the footers, the passes and the parts disagree. Only a bug can cause a mismatch."""
    rows = result.rows
    min_row_count = sum(task.n_live_rows for task in job.tasks if task.where is True)
    max_row_count = sum(task.n_live_rows for task in job.tasks)
    part_row_count = sum(part.rows for part in result.parts)
    unfitted_row_count = rows.fitted - pass_1_rows.fitted if pass_1_rows else 0
    allows_unfitted_rows = config.fit.select and job.read_spec.missing == "skip"
    if not (
        min_row_count <= rows.read <= max_row_count
        and part_row_count == (rows.read if job.writes_parts else 0)
        and (unfitted_row_count == 0 or (unfitted_row_count > 0 and allows_unfitted_rows))
    ):
        raise AssertionError(
            f"Row counts are inconsistent: pass 1 {pass_1_rows}, pass 2 {rows}, in parts {part_row_count}."
        )
    if not rows.read:
        raise DataError("No rows are left: input.where selects none. Check input.where.")
    if pass_1_rows and (config.fit.holdout or config.fit.where) and not rows.held_out:
        log.warning("No labelled rows are held out. Check fit.where, or that fit.holdout hashes many distinct values.")
