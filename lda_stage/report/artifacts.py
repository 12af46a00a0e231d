"""The files of a run directory that reports read. A directory that `save` wrote contains only the model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lda_stage.errors import DataError
from lda_stage.features.arrays import combine_chunks
from lda_stage.features.labels import get_label_values
from lda_stage.features.positive_class import resolve_positive_index
from lda_stage.filesystem import StoragePath
from lda_stage.fisher.metrics import compute_balanced_accuracy, compute_macro_f1, compute_ratios
from lda_stage.fisher.sample import select_highlighted_classes
from lda_stage.model import Model
from lda_stage.output.manifest import ClassificationMetrics, RunMetrics, read_manifest
from lda_stage.output.model_files import parse_table, read_model


@dataclass(frozen=True)
class EvaluationSplit:
    """The classification counts of the fitted rows or of the held-out rows."""

    key: str  # "fitted" or "held_out"
    display_name: str
    counts: dict[str, Any]  # the value of `key` in evaluation.json
    is_sampled: bool
    stored_metrics: dict[str, float | None] | None  # from the manifest; formats 1 and 2 have none

    @cached_property
    def metrics(self) -> dict[str, float | None]:
        """The stored metrics, or else the metrics derived from the counts."""
        if self.stored_metrics is not None:
            return self.stored_metrics
        metrics = {"accuracy": self.accuracy, "balanced_accuracy": None, "macro_f1": None, "log_loss": None}
        if not self.is_sampled:
            metrics["balanced_accuracy"] = self.balanced_accuracy
        if not self.is_sampled and self._predicted_weights is not None:
            metrics["macro_f1"] = compute_macro_f1(self.class_weights, self._predicted_weights, self.correct_weights)
        return metrics

    @property
    def _predicted_weights(self) -> np.ndarray | None:
        """(n_classes + 1,) the weight of the rows predicted as each class, if the matrix covers all classes."""
        matrix = np.array(self.counts["matrix"], float)
        return matrix.sum(axis=0) if len(matrix) == len(self.class_weights) else None

    @cached_property
    def precisions(self) -> list[float | None]:
        if "precision" in self.counts:
            return self.counts["precision"]
        if self._predicted_weights is None:
            return [None] * len(self.recalls)
        return compute_ratios(self.correct_weights[:-1], self._predicted_weights[:-1])

    @cached_property
    def recalls(self) -> list[float | None]:
        return compute_ratios(self.correct_weights[:-1], self.class_weights[:-1])

    @cached_property
    def class_weights(self) -> np.ndarray:
        """(n_classes + 1,) the total row weight of each class. The last element is for labels unknown to the model."""
        return np.array(self.counts["rows"], float)

    @cached_property
    def correct_weights(self) -> np.ndarray:
        """(n_classes + 1,) the weight of the correctly classified rows of each class."""
        return np.array(self.counts["correct"], float)

    @property
    def accuracy(self) -> float:
        return float(self.correct_weights.sum() / self.class_weights.sum())

    @property
    def balanced_accuracy(self) -> float:
        return compute_balanced_accuracy(self.class_weights, self.correct_weights)

    @property
    def is_weighted(self) -> bool:
        return "n_rows" in self.counts

    @property
    def n_rows(self) -> float:
        return self.counts.get("n_rows", self.class_weights.sum())

    @property
    def effective_sample_size(self) -> float:
        """The effective number of independent observations: groups under fit.holdout.by, and otherwise rows."""
        return self.counts.get("n_groups", self.counts.get("n_effective", self.n_rows))

    @property
    def effective_class_sizes(self) -> np.ndarray:
        """(n_classes + 1,) `effective_sample_size` for each class."""
        proportional_sizes = self.class_weights / self.class_weights.sum() * self.effective_sample_size
        return np.array(self.counts.get("n_effective_by_class", proportional_sizes))

    @property
    def mean_weight(self) -> float:
        return float(self.class_weights.sum() / self.n_rows)


@dataclass(frozen=True)
class RunArtifacts:
    model: Model
    metrics: RunMetrics | None
    evaluation: dict[str, Any] | None
    sample: pa.Table | None

    @cached_property
    def class_names(self) -> list[str]:
        return list(map(_format_label, get_label_values(self.model.labels)))

    @cached_property
    def highlighted_classes(self) -> list[int]:
        """The indices of the classes that plots draw in color."""
        return select_highlighted_classes(self.model.discriminant, self.model.scatter.counts).tolist()

    @property
    def positive_index(self) -> int | None:
        return resolve_positive_index(self.model.positive_index, self.model.scatter.counts)

    @property
    def positive_class(self) -> str | None:
        return None if self.positive_index is None else self.class_names[self.positive_index]

    @property
    def is_model_new(self) -> bool:
        """Whether this run fitted the model. Otherwise its rows may differ from the model's training rows."""
        return not self.metrics or (self.metrics.command != "transform" and self.metrics.model != "kept")

    @cached_property
    def splits(self) -> list[EvaluationSplit]:
        """The evaluated splits: the fitted rows, then the held-out rows."""
        evaluation = self.evaluation
        if not evaluation:
            return []
        stored_metrics = self.metrics.classification if self.metrics else ClassificationMetrics()
        splits = []
        if evaluation["fitted"]:
            if self.is_model_new and not (self.metrics and self.metrics.unfitted_row_count):
                display_name = "fitted rows"
            else:
                display_name = "other labelled rows" if evaluation["held_out"] else "labelled rows"
            is_sampled = evaluation["fitted_share"] < 1
            splits.append(
                EvaluationSplit("fitted", display_name, evaluation["fitted"], is_sampled, stored_metrics.fitted)
            )
        if evaluation["held_out"]:
            splits.append(
                EvaluationSplit("held_out", "held-out rows", evaluation["held_out"], False, stored_metrics.held_out)
            )
        return splits

    @cached_property
    def sample_codes(self) -> np.ndarray:
        """(n_sampled,) the class index of each row of `sample`."""
        assert self.sample is not None
        sample_labels = combine_chunks(self.sample["label"])
        class_labels = combine_chunks(pa.chunked_array([self.model.labels]))
        return pc.index_in(sample_labels, class_labels).to_numpy()


def _format_label(label: Any) -> str:
    if isinstance(label, bytes):
        return label.hex()
    return f"{label:.0f}" if isinstance(label, float) and label.is_integer() else str(label)


def read_artifacts(
    run_path: StoragePath, model: Model | None = None, metrics: RunMetrics | None = None
) -> RunArtifacts:
    """Read the run at `run_path`. A run in progress passes `model` and `metrics`, which it has not stored yet."""
    model = model or read_model(run_path, defer_matrices=True)
    file_names = run_path.list_names()
    sample = evaluation = None
    try:
        if "sample.parquet" in file_names:
            sample = parse_table((run_path / "sample.parquet").read())
        if "evaluation.json" in file_names:
            evaluation = msgspec.json.decode((run_path / "evaluation.json").read(), type=dict)
        if metrics is None and "manifest.json" in file_names:
            metrics = read_manifest(run_path)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise DataError(f"Cannot read the run at {run_path}: {error}. Restore it, or run again with --force.") from None
    return RunArtifacts(model, metrics, evaluation, sample)
