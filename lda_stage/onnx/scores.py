"""The scores of a model as ONNX nodes: the missing-value policy and `features.scoring.Scorer`."""

import numpy as np
from onnx import TensorProto

from lda_stage.features.numeric import NumericFeature
from lda_stage.fisher.discriminant import Discriminant
from lda_stage.model import Model
from lda_stage.onnx.basis import add_terms
from lda_stage.onnx.categories import add_lookup
from lda_stage.onnx.graph import GraphBuilder


def add_scores(graph: GraphBuilder, model: Model, null_string: str) -> str:
    """Add an input for each column of `model`, and return the (N, n_components) scores."""
    scorer = model.scorer
    summands = []
    values = None
    if model.columns:
        values = graph.add_node("Concat", *(_add_numeric_input(graph, feature) for feature in model.columns), axis=1)
        summands.append(_add_projection(graph, _apply_missing_policy(graph, model, values), scorer.discriminant))
    for column, lookup in zip(model.categorical, scorer.lookups, strict=True):
        graph.add_input(column.name, object, 1)
        summands.append(add_lookup(graph, column, lookup, null_string))
    if scorer.basis and scorer.basis.n_terms and scorer.term_discriminant:
        terms = add_terms(graph, scorer.basis, values, null_string)
        summands.append(_add_projection(graph, terms, scorer.term_discriminant))
    return graph.add_node("Sum", *summands)


def _add_projection(graph: GraphBuilder, values: str, discriminant: Discriminant) -> str:
    return graph.add_node("MatMul", graph.add_node("Sub", values, discriminant.center), discriminant.projection)


def _add_numeric_input(graph: GraphBuilder, feature: NumericFeature) -> str:
    values = graph.add_input(feature.name, float, feature.length or 1)
    if feature.selected_indices is None:
        return values
    return graph.add_node("Gather", values, np.array(feature.selected_indices), axis=1)


def _apply_missing_policy(graph: GraphBuilder, model: Model, values: str) -> str:
    """Return `values` (N, n_numeric) imputed under `missing: mean`, and with NaN where missing under `skip`."""
    is_finite = graph.add_is_finite(values)
    if model.missing == "mean" and model.fill_values is not None:
        return graph.add_node("Where", is_finite, values, model.fill_values[: model.feature_schema.n_numeric])
    if model.missing == "skip":
        return graph.add_node("Where", is_finite, values, np.nan)
    # ONNX has no assertion, but an index out of bounds is an error, which onnxruntime reports with the node's name.
    missing_counts = graph.add_row_sums(graph.add_node("Cast", graph.add_node("Not", is_finite), to=TensorProto.INT64))
    zeros = graph.add_node("Gather", np.zeros(1), missing_counts, name="lda-stage: a feature is NaN or infinite")
    return graph.add_node("Add", values, zeros)
