"""The posterior probabilities and the predicted label as ONNX nodes. This translates `Discriminant.classify`."""

import numpy as np
import pyarrow as pa

from lda_stage.features.labels import get_label_values
from lda_stage.model import Model
from lda_stage.onnx.graph import GraphBuilder

_INT64_LIMITS = np.iinfo(np.int64)


def convert_labels(labels: pa.Array) -> np.ndarray:
    """Return `labels` in a type that every ONNX runtime supports: int64, float64, or strings in an object array."""
    values = get_label_values(labels)
    if pa.types.is_floating(labels.type):
        return np.array(values, np.float64)
    if all(isinstance(value, int) and _INT64_LIMITS.min < value <= _INT64_LIMITS.max for value in values):
        return np.array(values, np.int64)
    return np.array([value.hex() if isinstance(value, bytes) else str(value) for value in values], object)


def add_prediction(
    graph: GraphBuilder, model: Model, scores: str, labels: np.ndarray, null_string: str
) -> tuple[str, str]:
    """Return the (N, n_classes) probabilities of `scores` (N, n_components), and the (N,) most probable of `labels`."""
    origin, slopes, intercepts = model.discriminant.logit_coefficients
    products = graph.add_node("MatMul", graph.add_node("Sub", scores, origin), slopes.T)
    logits = graph.add_node("Add", products, intercepts)
    probabilities = graph.add_node("Softmax", logits, axis=1)
    class_indices = graph.add_node("ArgMax", logits, axis=1, keepdims=0)
    if model.missing == "skip":
        null_label = {"f": np.nan, "i": _INT64_LIMITS.min, "O": null_string}[labels.dtype.kind]
        first_scores = graph.add_node("Gather", scores, np.array(0), axis=1)
        is_scored = graph.add_node("Equal", first_scores, first_scores)  # false for NaN
        class_indices = graph.add_node("Where", is_scored, class_indices, np.array(len(labels)))
        labels = np.append(labels, np.array([null_label], labels.dtype))
    return probabilities, graph.add_node("Gather", labels, class_indices)
