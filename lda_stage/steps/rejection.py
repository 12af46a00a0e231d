"""The handling of failed checks: name the features that drifted, and save the rejected model for inspection."""

import logging
from copy import replace
from dataclasses import dataclass

import numpy as np

from lda_stage.config import Config
from lda_stage.errors import CheckError, StageError
from lda_stage.executor import Executor
from lda_stage.fisher.comparison import compute_discordance, compute_feature_moments
from lda_stage.fisher.moments import Moments
from lda_stage.model import Model
from lda_stage.output.directory import may_replace_rejected
from lda_stage.output.manifest import RunMetrics
from lda_stage.output.runs import RejectedRunDirectory
from lda_stage.steps import recording
from lda_stage.steps.checks import CheckFailure, find_partition_failures
from lda_stage.steps.moments import MomentsPass
from lda_stage.steps.paths import get_output_path
from lda_stage.steps.plan import JobPlan
from lda_stage.steps.runner import run_uncached_pass
from lda_stage.steps.transform import get_fill_values
from lda_stage.steps.transform_pass import TransformResult
from lda_stage.steps.validation import validate_partitions

log = logging.getLogger(__name__)

_MAX_LISTED_FEATURES = 3


@dataclass(frozen=True)
class CheckEnforcer:
    config: Config
    executor: Executor
    job: JobPlan
    new_model: Model  # the model that this command fitted, or that was passed to `transform`
    reference: Model | None

    def enforce_checks(
        self,
        failures: list[CheckFailure],
        metrics: RunMetrics,
        model: Model,
        transform_result: TransformResult | None = None,
    ) -> None:
        """If there are `failures`, save `model` as the rejected run and raise `CheckError`."""
        if not failures:
            return
        if metrics.first_pass and not metrics.validation:  # a corrupt partition may be the cause of `failures`
            metrics, _ = validate_partitions(self.job, self.config, self.executor, metrics, model, self.reference)
            failures = find_partition_failures(metrics) + failures
        messages = [failure.message for failure in failures] + self._describe_feature_drift(failures, model)
        rejected_run = RejectedRunDirectory.create(get_output_path(self.config), model.model_id)
        hint = ""
        try:
            if may_replace_rejected(rejected_run, metrics.command):
                rejected_run.delete()
                metrics = replace(metrics, failures=tuple(messages))
                recording.record_run(rejected_run, self.config, self.job, model, transform_result, metrics, {})
                hint = f" `lda-stage show` and `report` can read the model from {rejected_run.path}."
        except (OSError, StageError) as error:  # this error must not replace the CheckError
            log.warning("Could not save the rejected model: %s.", error)
        raise CheckError(f"{' '.join(messages)} Nothing was published. Fix the input, or change the check.{hint}")

    def _describe_feature_drift(self, failures: list[CheckFailure], model: Model) -> list[str]:
        row_sets = {failure.explained_by for failure in failures}
        if "scored_rows" in row_sets:  # read only now, so that a run that passes its checks requires no third pass
            read_spec = replace(
                self.job.read_spec,
                features=model.columns,
                categorical=model.categorical,
                fill_values=get_fill_values(model),
            )
            moments = run_uncached_pass(MomentsPass(read_spec), self.job.tasks, self.executor)
            return (
                _describe_largest_drifts(model.feature_schema.feature_names, moments, model) if moments.weight else []
            )
        if "fitted_rows" not in row_sets or self.reference is None:
            return []
        moments = compute_feature_moments(self.new_model.scatter)
        return _describe_largest_drifts(self.new_model.feature_schema.feature_names, moments, self.reference)


def _describe_largest_drifts(feature_names: list[str], moments: Moments, reference: Model) -> list[str]:
    """Return a sentence that lists the features whose `moments` differ most from `reference`, if any differ."""
    reference_index_by_name = {name: j for j, name in enumerate(reference.features)}
    common_indices = [j for j, name in enumerate(feature_names) if name in reference_index_by_name]
    common_names = [feature_names[j] for j in common_indices]
    reference_indices = [reference_index_by_name[name] for name in common_names]
    new_moments = _select_moments(moments, common_indices)
    old_moments = _select_moments(compute_feature_moments(reference.scatter), reference_indices)
    drifts = compute_discordance(new_moments, old_moments)
    descriptions = [
        f"{common_names[index]!r} (mean {old_moments.means[index]:.4g} to {new_moments.means[index]:.4g}, "
        f"standard deviation {np.sqrt(old_moments.variances[index]):.4g} to "
        f"{np.sqrt(new_moments.variances[index]):.4g})"
        for index in np.argsort(-drifts, kind="stable")[:_MAX_LISTED_FEATURES]
        if drifts[index] > max(drifts.max() / 20, 1e-12)
    ]
    return [f"The features with the largest drift are {', '.join(descriptions)}."] if descriptions else []


def _select_moments(moments: Moments, feature_indices: list[int]) -> Moments:
    return Moments(moments.weight, moments.means[feature_indices], moments.variances[feature_indices])
