"""The scores of a model as SQL: the missing-value policy, the checks of the input, and `features.scoring.Scorer`."""

from collections.abc import Iterator, Sequence

from sqlglot import exp

from lda_stage.features.categorical import CategoricalFeature
from lda_stage.fisher.discriminant import Discriminant
from lda_stage.model import Model
from lda_stage.sql.basis import render_terms
from lda_stage.sql.categories import match_category, render_category_index
from lda_stage.sql.stages import StagedQuery
from lda_stage.sql.syntax import Syntax, format_double, render_sum


def render_scores(query: StagedQuery, model: Model) -> list[str]:
    """Add the stages that the scores require to `query`, and return the expression of each score."""
    syntax = query.syntax
    guards = " ".join(_render_guards(syntax, model))
    # This value is zero, or fails the query. Each score adds the value, because engines skip unused expressions.
    guard_terms = query.define_values([f"CASE {guards} ELSE {format_double(0)} END"] if guards else [])
    category_indices = _define_category_indices(query, model.categorical)

    scorer = model.scorer
    values = list(_render_numeric_values(syntax, model))
    fill_values = model.fill_values if model.missing == "mean" else None
    imputed_values = [
        syntax.render_imputation(value, None if fill_values is None else fill_values[index])
        for index, value in enumerate(values)
    ]
    products = [_render_projection(query, imputed_values, scorer.discriminant)]
    if scorer.basis and scorer.term_discriminant:
        terms = render_terms(query, scorer.basis, values, _define_category_indices(query, scorer.basis.categorical))
        products.append(_render_projection(query, terms, scorer.term_discriminant))

    scores = []
    for component, product_terms in enumerate(zip(*products, strict=True)):
        lookup_terms = [
            syntax.render_lookup(index, lookup[:, component])
            for index, lookup in zip(category_indices, scorer.lookups, strict=True)
        ]
        score = render_sum([*product_terms, *lookup_terms, *guard_terms])
        if model.missing == "error" and model.columns:
            score = f"COALESCE({score}, {syntax.render_error('a feature is null, NaN or infinite')})"
        scores.append(score)
    return scores


def _define_category_indices(query: StagedQuery, columns: Sequence[CategoricalFeature]) -> list[str]:
    syntax = query.syntax
    return query.define_values(
        render_category_index(column, match_category(syntax, column, syntax.render_column(column)))
        for column in columns
    )


def _render_projection(query: StagedQuery, values: Sequence[str], discriminant: Discriminant) -> list[str]:
    centered_values = [
        f"{value} - {format_double(center)}" for value, center in zip(values, discriminant.center, strict=True)
    ]
    return query.render_product(centered_values, discriminant.projection)


def _render_numeric_values(syntax: Syntax, model: Model) -> Iterator[str]:
    """Yield each numeric feature as a double, which may be null, NaN or infinite."""
    for feature in model.columns:
        reference = syntax.render_column(feature)
        for element_index in feature.element_indices:
            value = syntax.render_element(reference, element_index) if feature.length else reference
            if feature.is_bool:
                value = syntax.render_cast(value, "INT")
            yield syntax.render_cast(value, "DOUBLE")


def _render_guards(syntax: Syntax, model: Model) -> Iterator[str]:
    """Yield a WHEN clause that fails the query for each type of value that the batch job rejects."""
    for feature in model.columns:
        if feature.length:
            length = syntax.render_node(exp.ArraySize(this=exp.var(syntax.render_column(feature))))
            error = syntax.render_error(f"the vector {feature.name!r} does not have {feature.length} elements")
            yield f"WHEN {length} > 0 AND {length} <> {feature.length} THEN {error}"
    for column in model.categorical:
        match = match_category(syntax, column, syntax.render_column(column))
        if match.is_invalid:
            error = syntax.render_error(f"the category {column.name!r} has a value that is not {column.value_type}")
            yield f"WHEN {match.is_present} AND {match.is_invalid} THEN {error}"
