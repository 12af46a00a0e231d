"""Pass 2 on a worker: score the rows of a task, evaluate them, and write them as a Parquet part.

The result of a task is cached after its part is complete, and records the path of that part. It is used both to resume
a killed run and to reuse the parts of a published run. A part without a cached result is never reused.
"""

from collections import Counter
from contextlib import ExitStack
from copy import replace
from dataclasses import dataclass, field

import msgspec
import numpy as np
import pyarrow as pa

from lda_stage.dataset.tasks import Task
from lda_stage.errors import DataError, format_names
from lda_stage.executor import TaskContext
from lda_stage.features.batches import Batch, RowCounts, read_batches
from lda_stage.features.categorical import add_lookups
from lda_stage.features.labels import LabelEncoder
from lda_stage.features.read_spec import ReadSpec
from lda_stage.fisher.moments import Moments
from lda_stage.output.manifest import Part
from lda_stage.output.row_predicate import ROW_PREDICATE_KEY, build_part_predicate
from lda_stage.output.runs import RUN_ID, RunDirectory
from lda_stage.parquet.int96 import require_microseconds
from lda_stage.parquet.reader import ParquetReader
from lda_stage.parquet.row_group_buffer import CategoryOrderError
from lda_stage.parquet.writer import DictionaryRequiredError, PartWriter
from lda_stage.steps.evaluation import (
    EvaluationResult,
    EvaluationSpec,
    Evaluator,
    Predictions,
    classify_rows,
    merge_evaluations,
)
from lda_stage.steps.output_columns import (
    PartFormat,
    build_passthrough_columns,
    build_positive_columns,
    build_prediction_column,
    build_score_columns,
)
from lda_stage.steps.runner import Pass


@dataclass(frozen=True)
class TransformResult:
    """The result of pass 2 over one task or several."""

    rows: RowCounts
    evaluation: EvaluationResult
    score_moments: Moments
    parts: tuple[Part, ...]
    missing_counts: dict[str, int]  # rows with a missing value, by column
    unseen_counts: dict[str, int]  # rows whose value is not a category of the model, by column
    unseen_weights: dict[str, float]  # the total weight of those rows, as in `score_moments`


@dataclass(frozen=True)
class TransformPass(Pass[TransformResult]):
    read_spec: ReadSpec
    classes: pa.Array
    evaluation_spec: EvaluationSpec
    part_format: PartFormat | None  # if None, the pass only evaluates the model
    output_location: str  # part of the cache key, because outputs can share a cache but not parts
    run: RunDirectory = field(compare=False)
    title: str = field(compare=False)
    reader: ParquetReader = field(default_factory=ParquetReader, compare=False)

    result_type = TransformResult
    writes_files = True

    def process_task(self, task: Task, context: TaskContext) -> TransformResult:
        dictionary_columns: set[object] = {self.read_spec.label and self.read_spec.label.name, "prediction"}
        require_microseconds(task, set(self.part_format.passthrough_schema.names if self.part_format else ()))
        while True:
            try:
                return self._transform_task(task, context, dictionary_columns)
            except DictionaryRequiredError as error:
                dictionary_columns.add(error.leaf)
            except CategoryOrderError as error:
                file_names = format_names((str(split.file_info.path) for split in task.splits), 3)
                raise DataError(
                    f"The ordered categories of {error.args[0]!r} differ between {file_names}, and no file lists all "
                    "categories in one order. Use the same categories in every file, or list the other columns in "
                    "output.keep."
                ) from None

    def _transform_task(self, task: Task, context: TaskContext, dictionary_columns: set[object]) -> TransformResult:
        part_format = self.part_format
        discriminant = self.evaluation_spec.discriminant
        n_components = discriminant.n_components
        label_encoder = LabelEncoder(self.read_spec.label, self.classes) if self.read_spec.label else None
        passthrough_types = part_format.passthrough_types if part_format else {}
        passthrough_names = list(passthrough_types)
        added_names = part_format.schema.names[len(passthrough_names) :] if part_format else []
        evaluator = Evaluator(self.evaluation_spec, task, is_grouped=self.read_spec.id_column is not None)
        row_counts = RowCounts()
        score_moments = Moments.create_empty(n_components)
        missing_counts = Counter[str]()
        unseen_counts = Counter[str]()
        unseen_weights = {column.name: 0.0 for column in self.read_spec.categorical}
        writer = None
        with ExitStack() as resources:
            for batch in read_batches(
                task, self.read_spec, label_encoder, context, self.reader, passthrough_names, n_components
            ):
                scores, plot_values, unseen_masks = self._score_batch(batch)
                score_weights = batch.get_score_weights()
                missing_counts += batch.missing_counts
                for name, is_unseen in unseen_masks.items():
                    unseen_counts[name] += int(np.count_nonzero(is_unseen))
                    weights = is_unseen if score_weights is None else score_weights[is_unseen]
                    unseen_weights[name] += weights.sum().item()
                row_counts += batch.row_counts
                predictions = None
                if part_format and part_format.predict:
                    predictions = classify_rows(discriminant, scores, batch.class_codes, with_probabilities=True)
                if label_encoder is not None:
                    evaluator.add_batch(batch, scores, predictions, plot_values)
                if not part_format:
                    continue
                score_moments += Moments.from_rows(scores, score_weights)
                if writer is None:
                    writer = self._open_writer(task, part_format, dictionary_columns, resources)
                added_columns = self._build_added_columns(batch, part_format, scores, predictions)
                writer.write(
                    build_passthrough_columns(batch.rows, passthrough_types)
                    | dict(zip(added_names, added_columns, strict=True))
                )
            written_count = writer.close() if writer else 0
        parts = (self._stat_part(self._get_part_path(task), written_count),) if written_count else ()
        row_counts = replace(row_counts, written=written_count)
        return TransformResult(
            row_counts, evaluator.build_result(), score_moments, parts, missing_counts, unseen_counts, unseen_weights
        )

    @np.errstate(over="ignore", invalid="ignore")  # the row is skipped, or `build_score_columns` reports it
    def _score_batch(self, batch: Batch) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        """Return the scores of `batch`, its plot columns, and the row mask of each column with unseen categories."""
        category_indices = self.read_spec.encoder.get_category_indices(batch.categories)
        unseen_masks = {}
        for column, indices in zip(self.read_spec.categorical, category_indices, strict=False):
            is_unseen = indices == len(column.values)
            if is_unseen.any():
                unseen_masks[column.name] = is_unseen
        scorer = self.evaluation_spec.scorer
        plot_projection = self.evaluation_spec.plot_projection
        scores = scorer.allocate_scores(len(batch.rows))
        plot_values = np.empty((plot_projection.shape[1], len(batch.rows))).T
        for row_slice, values in batch.iterate_blocks():
            block_indices = [indices[row_slice] for indices in category_indices]
            scorer.score_block(values, block_indices, scores[row_slice])
            if plot_values.size:
                imputed_values = scorer.basis.impute_values(values) if scorer.basis else values
                np.matmul(plot_projection.T, imputed_values.T, out=plot_values[row_slice].T)
                plot_lookups = self.evaluation_spec.plot_lookups
                add_lookups(plot_values[row_slice], plot_lookups, block_indices[: len(plot_lookups)])
        if batch.is_skipped is not None:
            scores[batch.is_skipped] = 0
        return scores, plot_values, unseen_masks

    def _build_added_columns(
        self,
        batch: Batch,
        part_format: PartFormat,
        scores: np.ndarray,
        predictions: Predictions | None,
    ) -> list[pa.Array]:
        """Return the columns that follow the passthrough columns in `part_format.schema`."""
        is_skipped = batch.is_skipped
        columns = build_score_columns(batch.rows, scores, is_skipped, part_format)
        if self.read_spec.holdout:
            columns.append(pa.array(batch.is_held_out))
        if predictions is not None and predictions.probabilities is not None:
            columns.append(build_prediction_column(pa.array(predictions.codes, mask=is_skipped), self.classes))
            columns.append(pa.array(predictions.probabilities.astype(part_format.dtype), mask=is_skipped))
            if (positive_index := self.evaluation_spec.positive_index) is not None:
                log_odds = self.evaluation_spec.discriminant.compute_log_odds(scores, positive_index)
                columns += build_positive_columns(log_odds, is_skipped, part_format.dtype)
        return columns

    def _open_writer(
        self, task: Task, part_format: PartFormat, dictionary_columns: set[object], resources: ExitStack
    ) -> PartWriter:
        """Create the part of `task`. `resources` aborts the writer, if it is still open, and closes the file."""
        path = self.run.path / self._get_part_path(task)
        file = resources.enter_context(path.create(self.run.temporary_directory, durable=False))
        calendar_metadata = dict(task.splits[0].file_schema.calendar_metadata)
        schema = part_format.schema.with_metadata(part_format.schema.metadata | calendar_metadata)
        footer_metadata = {ROW_PREDICATE_KEY: msgspec.json.encode(build_part_predicate(task))}
        writer = PartWriter(
            file,
            schema,
            part_format.column_metadata,
            part_format.compression,
            footer_metadata,
            dictionary_columns,
            task.drops_rows,
        )
        resources.callback(writer.abort)
        return writer

    def _get_part_path(self, task: Task) -> str:
        return self.run.get_part_path(task.partition.directory, task.index)

    def _stat_part(self, part_path: str, n_rows: int) -> Part:
        file_info = (self.run.path / part_path).stat()
        if file_info is None:
            raise FileNotFoundError(f"{self.run.path / part_path} was deleted after it was written")
        return Part(part_path, n_rows, file_info.size, file_info.modified)

    def sync_files(self, result: TransformResult) -> None:
        for part in result.parts:
            (self.run.path / part.path).sync()

    def reuse_result(self, task: Task, cached_result: TransformResult) -> TransformResult | None:
        if not cached_result.parts:
            return cached_result
        (cached_part,) = cached_result.parts
        source_run = RunDirectory(self.run.output, RUN_ID.findall(cached_part.path)[-1])
        source_path = source_run.path / cached_part.path
        file_info = source_path.stat()
        if file_info is None or (file_info.size, file_info.modified) != (cached_part.bytes, cached_part.modified):
            return None
        part_path = self._get_part_path(task)
        try:
            if cached_part.path != part_path:  # they are equal if this run executes the task a second time
                source_path.copy_to(self.run.path / part_path)
        except FileNotFoundError:  # a concurrent run has deleted the source
            return None
        is_same_part = cached_part.path == source_run.get_part_path(task.partition.directory, task.index)
        origin = (cached_part.origin or source_run.id) if is_same_part else ""
        part = replace(self._stat_part(part_path, cached_part.rows), origin=origin)
        return replace(cached_result, parts=(part,))

    def merge(self, left: TransformResult, right: TransformResult) -> TransformResult:
        return TransformResult(
            rows=left.rows + right.rows,
            evaluation=merge_evaluations(left.evaluation, right.evaluation, self.evaluation_spec.sample_quotas),
            score_moments=left.score_moments + right.score_moments,
            parts=left.parts + right.parts,
            missing_counts=Counter(left.missing_counts) + Counter(right.missing_counts),
            unseen_counts=Counter(left.unseen_counts) + Counter(right.unseen_counts),
            unseen_weights={name: weight + right.unseen_weights[name] for name, weight in left.unseen_weights.items()},
        )
