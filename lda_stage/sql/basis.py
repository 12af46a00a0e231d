"""The terms of a basis as SQL. This translates `Basis.compute_terms`."""

from collections.abc import Sequence

from lda_stage.features.basis import MIN_EXPONENT, Basis
from lda_stage.sql.stages import StagedQuery
from lda_stage.sql.syntax import format_double, render_sum


def render_terms(query: StagedQuery, basis: Basis, values: Sequence[str], category_indices: Sequence[str]) -> list[str]:
    """Return the (n_terms,) terms, which are never null, of the numeric features `values` before imputation.

    `category_indices` has the name of an index for each of `basis.categorical`.
    """
    syntax = query.syntax
    has_kernels = len(basis.centers) > 0
    used_indices = sorted({*basis.ramp_features, *(basis.linear_features if has_kernels else ())})
    imputed_names = query.define_values(syntax.render_imputation(values[j], basis.fill_values[j]) for j in used_indices)
    imputed_values = dict(zip(used_indices, imputed_names, strict=True))
    terms = [
        _render_ramp(imputed_values[index], lower_knot, upper_knot)
        for index, lower_knot, upper_knot in zip(basis.ramp_features, basis.ramp_lower, basis.ramp_upper, strict=True)
    ]
    terms += [
        syntax.render_cast(f"CASE WHEN {syntax.render_is_finite(values[index])} THEN 0 ELSE 1 END", "DOUBLE")
        for index in basis.missing_features
    ]
    if not has_kernels:
        return terms
    linear_values = [
        f"{imputed_values[index]} - {format_double(basis.fill_values[index])}" for index in basis.linear_features
    ]
    inputs = query.define_values([*linear_values, *terms])
    return inputs[len(linear_values) :] + _render_kernels(query, basis, inputs, category_indices)


def _render_ramp(value: str, lower: float, upper: float) -> str:
    clipped_value = f"LEAST(GREATEST({value}, {format_double(lower)}), {format_double(upper)})"
    return f"({clipped_value} - {format_double(lower)}) / {format_double(upper - lower)}"


def _render_kernels(
    query: StagedQuery, basis: Basis, inputs: Sequence[str], category_indices: Sequence[str]
) -> list[str]:
    """Return the (n_centers,) kernels. `inputs` has a name for each row of `basis.coordinate_weights`."""
    sums = []
    for coordinate, weights in enumerate(basis.coordinate_weights.T):
        lookup_terms = [
            query.syntax.render_lookup(index, lookup[:, coordinate])
            for index, lookup in zip(category_indices, basis.coordinate_lookups, strict=True)
            if lookup[:, coordinate].any()
        ]
        sums.append(render_sum([query.render_sparse_product(inputs, weights), *lookup_terms]))
    coordinates = query.define_values(sums)
    squares = [f"{coordinate} * {coordinate}" for coordinate in coordinates]
    products = query.render_product([*squares, *coordinates], basis.exponent_weights[:-1])
    return [
        f"EXP(GREATEST({product} + {format_double(constant)}, {format_double(MIN_EXPONENT)}))"
        for product, constant in zip(products, basis.exponent_weights[-1], strict=True)
    ]
