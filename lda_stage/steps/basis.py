"""The step before pass 1 that resolves `fit.basis` from the reference, the cache or a sample."""

import logging
from dataclasses import dataclass, replace

import msgspec

from lda_stage.config import Config
from lda_stage.executor import Executor, limit_blas_threads
from lda_stage.features.basis import Basis
from lda_stage.features.basis_estimation import estimate_basis
from lda_stage.features.basis_selection import select_input_features
from lda_stage.features.schema import FeatureSchema
from lda_stage.fitting import get_input_settings
from lda_stage.model import Model
from lda_stage.output.cache import canonicalize_value, compute_cache_key
from lda_stage.output.model_schema import (
    StoredBasis,
    StoredFeatureSchema,
    decode_basis,
    decode_feature_schema,
    encode_basis,
    encode_feature_schema,
)
from lda_stage.steps.basis_sample import sample_rows
from lda_stage.steps.class_codes import recode_model
from lda_stage.steps.paths import get_cache_directory
from lda_stage.steps.plan import JobPlan

log = logging.getLogger(__name__)

_BASIS_KEYS = ("basis", "knots", "centers", "select")  # the keys of `fit` that determine a basis


@dataclass(frozen=True)
class _CachedBasis:
    schema: StoredFeatureSchema  # the features that remain after fit.select
    basis: StoredBasis


def resolve_basis(
    job: JobPlan, config: Config, executor: Executor, reference: Model | None, force: bool
) -> tuple[JobPlan, set[str]]:
    """Return `job` with the basis and its features in `read_spec`, and its keys in the statistics cache."""
    if config.fit.basis == "linear":
        return job, set()
    cache_key = _compute_basis_key(job, config)
    known_job = _apply_reference_basis(job, config, reference)
    if known_job:
        log.info("The basis of the reference is reused.")
    elif not force:
        known_job = _apply_cached_basis(job, config)
    if known_job:
        return known_job, {cache_key}

    schema = job.read_spec.feature_schema
    sample = sample_rows(job.read_spec, job.fit_tasks, executor, job.reader)
    with limit_blas_threads(with_scipy=True):
        if config.fit.select:
            sample, schema = select_input_features(sample, schema, config.fit.knots, config.fit.select)
        basis = estimate_basis(sample, schema, config.fit.basis, config.fit.knots, config.fit.centers)
    entry = _CachedBasis(encode_feature_schema(schema), encode_basis(basis))
    get_cache_directory(config, "statistics").put(cache_key, entry)
    # A decoded basis has the memory layout of a cached basis, and therefore yields the same rounding errors.
    return _apply_entry(job, entry), {cache_key}


def find_known_basis(job: JobPlan, config: Config, reference: Model | None) -> JobPlan | None:
    """Return the job of `resolve_basis`, or None if that would read rows."""
    return _apply_reference_basis(job, config, reference) or _apply_cached_basis(job, config)


def _compute_basis_key(job: JobPlan, config: Config) -> str:
    settings = [getattr(config.fit, key) for key in _BASIS_KEYS]
    return compute_cache_key(canonicalize_value(job.read_spec), settings, [task.identity for task in job.fit_tasks])


def _apply_cached_basis(job: JobPlan, config: Config) -> JobPlan | None:
    entry = get_cache_directory(config, "statistics").get(_compute_basis_key(job, config), _CachedBasis)
    return _apply_entry(job, entry) if entry else None


def _apply_entry(job: JobPlan, entry: _CachedBasis) -> JobPlan:
    schema = decode_feature_schema(msgspec.to_builtins(entry.schema))
    return _apply_basis(job, schema, decode_basis(msgspec.to_builtins(entry.basis)))


def _apply_reference_basis(job: JobPlan, config: Config, reference: Model | None) -> JobPlan | None:
    """Return `job` with the basis of `reference`, or None if that is not requested or has other settings or columns."""
    if not (reference and config.reuses_reference_basis):
        return None
    reference = recode_model(reference, job.read_spec.class_names)
    reference_derived = reference.settings.get("input", {}).get("derived")
    reference_candidates = reference.candidate_schema or reference.feature_schema
    if (
        reference.basis is None
        or reference.label != config.input.label
        or any(reference.settings[key] != getattr(config.fit, key) for key in _BASIS_KEYS)
        or reference_derived != get_input_settings(config.input).get("derived")
        or _describe_columns(reference_candidates) != _describe_columns(job.read_spec.feature_schema)
    ):
        return None
    return _apply_basis(job, reference.feature_schema, reference.basis)


def _describe_columns(schema: FeatureSchema) -> set[tuple[str, int | str | None]]:
    numeric_columns = [(column.name, column.length) for column in schema.features]
    return {*numeric_columns, *((column.name, "categorical") for column in schema.categorical)}


def _apply_basis(job: JobPlan, schema: FeatureSchema, basis: Basis) -> JobPlan:
    """Return `job` reading the columns of `schema` in that order, to which the feature indices of `basis` refer."""
    read_spec = job.read_spec
    numeric_by_name = {column.name: column for column in read_spec.features}
    categorical_by_name = {column.name: column for column in read_spec.categorical}
    features = tuple(
        replace(numeric_by_name[column.name], selected_indices=column.selected_indices) for column in schema.features
    )
    categorical_columns = tuple(categorical_by_name[column.name] for column in schema.categorical)
    drops_features = len(FeatureSchema(features, categorical_columns).column_names) < len(
        read_spec.feature_schema.column_names
    )
    drops_features = drops_features or schema.n_numeric < read_spec.n_numeric
    hashed_schema = read_spec.feature_schema if drops_features and read_spec.hashes_values else None
    read_spec = replace(
        read_spec, features=features, categorical=categorical_columns, hashed_schema=hashed_schema, basis=basis
    )
    return replace(job, read_spec=read_spec)
