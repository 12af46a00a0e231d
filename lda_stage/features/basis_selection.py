"""`fit.select` under a basis: forward selection of input features by the additive model of the sample."""

from dataclasses import replace

import numpy as np

from lda_stage.features.basis_estimation import BasisSample, fit_additive_model, prepare_sample
from lda_stage.features.schema import FeatureSchema
from lda_stage.fisher.ridge import RidgeProblem


def select_input_features(
    sample: BasisSample, schema: FeatureSchema, knots: int | str, count: int
) -> tuple[BasisSample, FeatureSchema]:
    """Return `sample` and `schema` restricted to `count` scalars, vector elements or whole categorical columns."""
    prepared_sample = prepare_sample(sample, schema)
    additive_model = fit_additive_model(prepared_sample, schema, knots)
    basis = additive_model.basis
    column_features = np.concatenate([basis.linear_features, basis.ramp_features, basis.missing_features])
    groups = [np.flatnonzero(column_features == index) for index in range(schema.n_numeric)]
    problem = RidgeProblem.from_rows(additive_model.columns, additive_model.targets, prepared_sample.weights)
    selected_indices = np.sort(
        problem.select_groups(groups + additive_model.category_columns, additive_model.penalties, count)
    )
    numeric_indices = selected_indices[selected_indices < schema.n_numeric]
    categorical_indices = selected_indices[len(numeric_indices) :] - schema.n_numeric
    features = FeatureSchema(schema.features).select_features(numeric_indices).features
    categorical_columns = tuple(schema.categorical[index] for index in categorical_indices)
    categories = tuple(sample.categories[index] for index in categorical_indices)
    selected_sample = replace(sample, values=sample.values[:, numeric_indices], categories=categories)
    return selected_sample, FeatureSchema(features, categorical_columns)
