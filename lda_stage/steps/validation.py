"""The command hooks of checks.validate_partitions. If that key is unset, they are no-ops with no imports."""

from lda_stage.config import Config
from lda_stage.executor import Executor
from lda_stage.model import Model
from lda_stage.output.manifest import RunMetrics
from lda_stage.steps.plan import JobPlan


def enable_sampling(job: JobPlan, config: Config, force: bool, baseline_model: Model | None) -> JobPlan:
    """Return `job` such that its next pass also samples the partitions."""
    if not config.checks.validate_partitions:
        return job
    from lda_stage.steps import partition_validation

    return partition_validation.enable_sampling(job, config, force, baseline_model)


def continue_sampling(job: JobPlan, config: Config, force: bool, baseline_model: Model | None) -> JobPlan:
    """Return `job` with pass 2 set to sample the partitions or fit.select features that pass 1 did not sample."""
    return enable_sampling(job, config, force and config.fit.select is not None, baseline_model)


def validate_partitions(
    job: JobPlan, config: Config, executor: Executor, metrics: RunMetrics, model: Model, baseline_model: Model | None
) -> tuple[RunMetrics, Model]:
    """Return `metrics` with the result of the validation, and `model` with its new baseline."""
    if not config.checks.validate_partitions:
        return metrics, model
    from lda_stage.steps import partition_validation

    return partition_validation.validate_partitions(job, config, executor, metrics, model, baseline_model)
