"""The sample and the estimation of a basis."""

import numpy as np
import pytest

from lda_stage.features.basis_estimation import (
    BasisSample,
    count_max_terms,
    estimate_basis,
    remove_kernels,
    select_sample_rows,
)
from lda_stage.features.numeric import NumericFeature
from lda_stage.features.schema import FeatureSchema

SCHEMA = FeatureSchema((NumericFeature("dense"), NumericFeature("sparse")))


@pytest.fixture
def sample():
    generator = np.random.default_rng(0)
    values = generator.normal(size=(800, 2))
    values[100:, 1] = 0
    values[:20, 0] = np.nan
    return BasisSample(values, (), (values[:, 0] ** 2 > 0.5).astype(int), np.ones(800))


def test_sample_of_samples_equals_the_sample_of_all_rows_and_has_every_class():
    generator = np.random.default_rng(0)
    classes = generator.permutation(np.repeat([0, 1, 2], [900, 97, 3]))
    priorities = generator.random(1000)
    parts = np.split(np.arange(1000), [10, 400])
    rows = np.concatenate([part[select_sample_rows(classes[part], priorities[part], 100)] for part in parts])
    merged_rows = rows[select_sample_rows(classes[rows], priorities[rows], 100)]
    np.testing.assert_array_equal(merged_rows, select_sample_rows(classes, priorities, 100))
    assert np.bincount(classes[merged_rows]).tolist() == [48, 48, 3]


def test_spline_basis_is_the_rbf_basis_without_kernels(sample):
    basis = estimate_basis(sample, SCHEMA, "rbf", centers=10)
    assert remove_kernels(basis).digest == estimate_basis(sample, SCHEMA, "spline").digest
    assert basis.n_terms <= count_max_terms(SCHEMA, "rbf", "auto", 10, 800)


def test_mostly_zero_feature_has_full_knot_count(sample):
    basis = estimate_basis(sample, SCHEMA, "spline", knots=10)
    assert np.bincount(basis.ramp_features).tolist() == [10, 10]


def test_terms_match_their_formulas(sample):
    basis = estimate_basis(sample, SCHEMA, "rbf", centers=10)
    is_missing = np.isnan(sample.values)
    x = np.where(is_missing, np.nanmean(sample.values, axis=0), sample.values)
    ramps = np.clip((x[:, basis.ramp_features] - basis.ramp_lower) / (basis.ramp_upper - basis.ramp_lower), 0, 1)
    additive_terms = np.hstack([ramps, is_missing[:, :1]])
    coordinates = additive_terms @ basis.coordinate_weights
    kernels = np.exp(-(basis.precisions * (coordinates[:, None] - basis.centers) ** 2).sum(axis=2))
    np.testing.assert_allclose(basis.compute_terms(sample.values, ()), np.hstack([additive_terms, kernels]), atol=1e-10)
