"""The predicted label and its posterior probability as SQL. This translates `Discriminant.classify`."""

import math
from collections.abc import Sequence

import pyarrow as pa
from sqlglot import exp

from lda_stage.model import Model
from lda_stage.sql.stages import StagedQuery
from lda_stage.sql.syntax import Syntax, format_double, render_maximum, render_sum


def render_prediction(query: StagedQuery, model: Model, scores: Sequence[str]) -> dict[str, str]:
    """Return the expressions of `prediction` and `probability` for the named `scores`. Null scores yield nulls."""
    origin, slopes, intercepts = model.discriminant.logit_coefficients
    centered_scores = [f"{score} - {format_double(center)}" for score, center in zip(scores, origin, strict=True)]
    products = query.render_product(centered_scores, slopes.T)
    logits = query.define_values(
        f"{product} + {format_double(intercept)}" for product, intercept in zip(products, intercepts, strict=True)
    )
    (max_logit,) = query.define_values([render_maximum(logits)])
    labels = _render_labels(query.syntax, model.labels)
    cases = "".join(f"\n    WHEN {logit} THEN {label}" for logit, label in zip(logits, labels, strict=True))
    total_odds = render_sum([query.syntax.render_exp(f"{logit} - {max_logit}") for logit in logits])
    return {"prediction": f"CASE {max_logit}{cases} END", "probability": f"{format_double(1)} / ({total_odds})"}


def _render_labels(syntax: Syntax, labels: pa.Array) -> list[str]:
    """Return a literal for each of `labels`, in the closest SQL type."""
    data_type = labels.type
    if pa.types.is_boolean(data_type) or pa.types.is_integer(data_type):
        return [str(label).upper() for label in labels.to_pylist()]
    if pa.types.is_floating(data_type):
        return [syntax.render_cast(_render_float(syntax, label), "DOUBLE") for label in labels.to_pylist()]
    if pa.types.is_fixed_size_binary(data_type):
        return [_render_bytes(syntax, label) for label in labels.to_pylist()]
    values = map(str, labels.to_pylist()) if data_type == pa.uuid() else labels.cast(pa.string()).to_pylist()
    literals = list(map(syntax.render_string, values))
    sql_type = _get_label_sql_type(data_type, syntax.dialect)
    return [syntax.render_cast(literal, sql_type) for literal in literals] if sql_type else literals


def _render_float(syntax: Syntax, value: float) -> str:
    if math.isfinite(value):
        return format_double(value)
    return syntax.render_string("Infinity" if value > 0 else "-Infinity")


def _render_bytes(syntax: Syntax, value: bytes) -> str:
    if syntax.dialect == "postgres":  # sqlglot has no translation of UNHEX for this dialect
        return f"DECODE('{value.hex()}', 'hex')"
    return syntax.render_node(exp.Unhex(this=exp.Literal.string(value.hex())))


def _get_label_sql_type(data_type: pa.DataType, dialect: str) -> str | None:
    """Return the SQL type to which the string of a label of `data_type` is cast, or None if it remains a string."""
    if pa.types.is_date(data_type):
        return "DATE"
    if pa.types.is_timestamp(data_type) and data_type.tz:
        return "TIMESTAMPTZ"
    if pa.types.is_timestamp(data_type):
        return "TIMESTAMPNTZ" if dialect == "spark" else "TIMESTAMP"
    if pa.types.is_decimal(data_type):
        return f"DECIMAL({data_type.precision}, {data_type.scale})"
    return "UUID" if data_type == pa.uuid() and dialect in ("duckdb", "postgres", "trino") else None
