"""Cross-validation trials. A trial solves one basis and shrinkage without one fold, and evaluates it on that fold."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import add
from typing import NamedTuple

import numpy as np

from lda_stage.config import Config
from lda_stage.config.schema import FitConfig
from lda_stage.errors import DataError
from lda_stage.executor import Executor, ProgressCallback, limit_blas_threads
from lda_stage.features.basis_estimation import BasisSample
from lda_stage.features.categorical import append_indicators
from lda_stage.features.numeric import apply_missing_policy, get_element_names
from lda_stage.features.read_spec import ReadSpec
from lda_stage.features.schema import FeatureSchema
from lda_stage.fisher.rank import RANK_SAMPLE_ROWS
from lda_stage.steps import fit
from lda_stage.tuning.folds import Folds
from lda_stage.tuning.grid import BasisName, Shrinkage
from lda_stage.tuning.sample import FoldSample
from lda_stage.tuning.scoring import MetricEvaluator, PredictionTotals
from lda_stage.tuning.training import TrainingSet, summarize_expanded_rows

MAX_CLUSTERS = 50  # The totals of more folds are combined, which bounds their memory.
_BATCH_VALUE_COUNT = 1 << 21  # rows times columns that are scored at once
_MIN_BATCH_ROWS = 1000


class Candidate(NamedTuple):
    basis: BasisName
    shrinkage: Shrinkage


@dataclass(frozen=True)
class TrialResult:
    totals: PredictionTotals
    max_components: int  # the largest valid fit.components
    n_separating_components: int  # the discriminating components; a larger count is clipped to this value

    def __add__(self, other: TrialResult) -> TrialResult:
        return TrialResult(
            self.totals + other.totals,
            max(self.max_components, other.max_components),
            max(self.n_separating_components, other.n_separating_components),
        )


@dataclass(frozen=True)
class FitFailure:
    """A model could not be fitted on a fold's training statistics."""

    message: str


type CandidateResult = list[TrialResult] | FitFailure  # one TrialResult for each cluster of folds
type LinearSummarizer = Callable[[], TrainingSet]  # returns a fold's training set for the linear basis


@dataclass(frozen=True)
class TrialRunner:
    config: Config
    read_spec: ReadSpec  # whose columns `sample` has
    eps: np.ndarray  # (n_numeric,) the machine epsilon of each numeric feature's stored type
    folds: Folds
    priors: np.ndarray | None  # (n_classes,)
    sample: FoldSample
    evaluator: MetricEvaluator
    component_counts: list[int]

    def run_trials(
        self,
        candidates: Sequence[Candidate],
        linear_summarizers: Iterable[LinearSummarizer],
        executor: Executor,
        progress: ProgressCallback,
    ) -> dict[Candidate, CandidateResult]:
        """Return, for each of `candidates`, the results of the folds that have sampled rows, or the first failure."""
        clusters: dict[Candidate, dict[int, TrialResult]] = {candidate: {} for candidate in candidates}
        failures: dict[Candidate, FitFailure] = {}
        with progress("folds", len(self.folds.fold_indices)) as advance_progress:
            for fold_index, summarize_linear in enumerate(linear_summarizers):
                is_tested = self.sample.fold_indices == fold_index
                pending_shrinkages = [
                    candidate for candidate in candidates if candidate not in failures and is_tested.any()
                ]
                training_sets = self.summarize_fold(
                    is_tested, {basis for basis, _ in pending_shrinkages}, summarize_linear
                )
                results = self.run_fold(is_tested, pending_shrinkages, training_sets, executor)
                del training_sets  # before the next fold allocates its training sets
                for candidate, result in results.items():
                    if isinstance(result, FitFailure):
                        failures[candidate] = FitFailure(f"Without {self.folds.names[fold_index]}: {result.message}")
                    else:
                        previous_result = clusters[candidate].get(fold_index % MAX_CLUSTERS)
                        clusters[candidate][fold_index % MAX_CLUSTERS] = (
                            previous_result + result if previous_result else result
                        )
                advance_progress(1)
        return {candidate: failures.get(candidate, list(clusters[candidate].values())) for candidate in candidates}

    def run_fold(
        self,
        is_tested: np.ndarray,
        candidates: Sequence[Candidate],
        training_sets: dict[BasisName, TrainingSet | FitFailure],
        executor: Executor,
    ) -> dict[Candidate, TrialResult | FitFailure]:
        """Return the result of each of `candidates` on the sampled rows of the (n_rows,) mask `is_tested`."""

        def try_candidate(candidate: Candidate) -> TrialResult | FitFailure:
            training_set = training_sets[candidate.basis]
            if isinstance(training_set, FitFailure):
                return training_set
            try:
                return self._run_trial(is_tested, training_set, candidate)
            except DataError as error:
                return FitFailure(str(error))

        return dict(zip(candidates, executor.map("solve", try_candidate, list(candidates)), strict=True))

    def summarize_fold(
        self, is_tested: np.ndarray, bases: set[BasisName], summarize_linear: LinearSummarizer | None
    ) -> dict[BasisName, TrainingSet | FitFailure]:
        """Return the training set of each of `bases`, without the sampled rows of the (n_rows,) mask `is_tested`.

        Without `summarize_linear`, that of the linear basis has only sampled rows, as the others always do.
        """
        training_sets: dict[BasisName, TrainingSet | FitFailure] = {}
        if summarize_linear and "linear" in bases:
            try:
                training_sets["linear"] = summarize_linear()
            except DataError as error:
                training_sets["linear"] = FitFailure(str(error))
        if expanded_bases := sorted(bases - training_sets.keys()):
            rows = self.sample.rows.take_rows(np.flatnonzero(~is_tested))
            labels = list(self.folds.class_indices)
            try:
                if not len(rows.weights):
                    raise DataError("The other folds have no sampled rows.")
                with limit_blas_threads(with_scipy=True):
                    training_sets |= summarize_expanded_rows(rows, labels, self.read_spec, self.config, expanded_bases)
            except DataError as error:
                training_sets |= dict.fromkeys(expanded_bases, FitFailure(str(error)))
        return training_sets

    def _run_trial(self, is_tested: np.ndarray, training_set: TrainingSet, candidate: Candidate) -> TrialResult:
        statistics = training_set.statistics
        read_spec = training_set.read_spec
        training_classes = np.array([self.folds.class_indices[label] for label in statistics.labels])
        fit_config = self._build_fit_config(candidate, training_classes)
        sample_rows = partial(self._sample_training_rows, is_tested, read_spec)
        eps = self.eps[self._find_numeric_columns(read_spec.feature_schema)]
        solution = fit.solve_statistics(statistics, read_spec, fit_config, eps, sample_rows)
        n_separating_components = solution.discriminant.n_components
        n_components = min(self.component_counts[-1], n_separating_components)
        solution = replace(solution, discriminant=solution.discriminant.truncate_components(n_components))
        model = fit.build_model_from_solution(solution, statistics, read_spec, fit_config)

        def evaluate_batch(row_indices: np.ndarray) -> PredictionTotals:
            rows = self._take_rows(row_indices, model.feature_schema)
            scores = model.score_encoded_rows(rows.values, model.encoder.get_category_indices(rows.categories))
            return self.evaluator.evaluate_rows(
                model.discriminant, training_classes, scores, rows, self.component_counts
            )

        test_rows = np.flatnonzero(is_tested)
        batch_size = max(_BATCH_VALUE_COUNT // max(read_spec.row_width, n_components), _MIN_BATCH_ROWS)
        batches = np.split(test_rows, range(batch_size, len(test_rows), batch_size))
        totals = reduce(add, map(evaluate_batch, batches))
        return TrialResult(totals, len(solution.eigenvalues), n_separating_components)

    def _build_fit_config(self, candidate: Candidate, training_classes: np.ndarray) -> FitConfig:
        """Return the config of `candidate`, with all components and explicit priors limited to `training_classes`."""
        priors = self.config.fit.priors
        if self.priors is not None:
            priors = {str(self.folds.class_names[index]): self.priors[index] for index in training_classes}
        return replace(self.config.fit, **candidate._asdict(), priors=priors, components=None, explained=None)

    @cached_property
    def _index_by_feature_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(get_element_names(self.read_spec.features))}

    def _find_numeric_columns(self, schema: FeatureSchema) -> slice | list[int]:
        """Return the sample columns that contain the numeric features of `schema`, which fit.select may reduce."""
        if schema.n_numeric == self.sample.rows.values.shape[1]:
            return slice(None)
        return [self._index_by_feature_name[name] for name in get_element_names(schema.features)]

    def _take_rows(self, row_indices: np.ndarray, schema: FeatureSchema) -> BasisSample:
        """Return the sampled rows at `row_indices`, with the columns of `schema`."""
        rows = self.sample.rows.take_rows(row_indices)
        names = [column.name for column in self.read_spec.categorical]
        categories = tuple(rows.categories[names.index(column.name)] for column in schema.categorical)
        return replace(rows, values=rows.values[:, self._find_numeric_columns(schema)], categories=categories)

    def _sample_training_rows(self, is_tested: np.ndarray, read_spec: ReadSpec) -> np.ndarray:
        """Return evenly spaced sampled rows outside `is_tested`, of shape (n_rows, n_features), for the rank check."""
        training_rows = np.flatnonzero(~is_tested)
        stride = len(training_rows) // (4 * RANK_SAMPLE_ROWS) + 1
        rows = self._take_rows(training_rows[::stride], read_spec.feature_schema)
        fill_values = read_spec.basis.fill_values if read_spec.basis else read_spec.fill_values
        x = apply_missing_policy(rows.values, read_spec.missing, fill_values, read_spec.features)[0]
        return append_indicators(x, rows.categories, read_spec.categorical, np.arange(len(x)))
