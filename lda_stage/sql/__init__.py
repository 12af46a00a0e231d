"""Translation of a model to a SELECT."""

from sqlglot.errors import SqlglotError

from lda_stage.errors import ConfigError, suggest_name
from lda_stage.model import Model
from lda_stage.sql.derived import define_derived_columns
from lda_stage.sql.prediction import render_prediction
from lda_stage.sql.scores import render_scores
from lda_stage.sql.stages import StagedQuery
from lda_stage.sql.syntax import Syntax

DIALECTS = ("duckdb", "spark", "postgres", "bigquery", "snowflake", "trino")

_DIALECT_ALIASES = {"postgresql": "postgres", "sparksql": "spark", "pyspark": "spark"}


def build_query(model: Model, table: str, dialect: str, prefix: str, predict: bool = False) -> str:
    """Return a SELECT of the columns of `table`, followed by the scores of `model` as `prefix`1, `prefix`2, ...

    With `predict`, the columns `prediction` and `probability` follow.
    """
    dialect_name = _DIALECT_ALIASES.get(dialect.lower(), dialect.lower())
    if dialect_name not in DIALECTS:
        raise ConfigError(
            f"--dialect is {dialect!r}, expected one of {', '.join(DIALECTS)}. {suggest_name(dialect, list(DIALECTS))}"
        )
    query = StagedQuery(Syntax(dialect_name), table, name_prefix=f"_lda{model.model_id[:4]}_")
    try:
        define_derived_columns(query, model.derivations)
        scores = render_scores(query, model)
        predictions = {}
        if predict:
            scores = query.define_values(scores)
            predictions = render_prediction(query, model, scores)
        return query.render_select({f"{prefix}{number}": score for number, score in enumerate(scores, 1)} | predictions)
    except SqlglotError as error:
        raise ConfigError(f"--dialect: this model cannot be written for {dialect}: {error}.") from None
