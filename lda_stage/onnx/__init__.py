"""Translation of a model to an ONNX graph of standard operators, which computes in float64."""

import json

from lda_stage.errors import ConfigError

try:
    import onnx
except ModuleNotFoundError as error:
    raise ConfigError(f"The onnx command requires {error.name}. Install lda-stage with its onnx extra.") from None

from lda_stage.model import Model
from lda_stage.onnx.categories import choose_null_string
from lda_stage.onnx.graph import GraphBuilder
from lda_stage.onnx.prediction import add_prediction, convert_labels
from lda_stage.onnx.scores import add_scores
from lda_stage.version import VERSION

# These are the versions of ONNX 1.13 (2022), so that a service need not upgrade its runtime.
_OPSET_VERSIONS = {"": 18, "ai.onnx.ml": 3}
_IR_VERSION = 8


def build_onnx_model(model: Model) -> onnx.ModelProto:
    """Return a graph from the input columns of `model` to `scores`, `probabilities` and `label`."""
    null_string = choose_null_string(model)
    labels = convert_labels(model.labels)
    graph = GraphBuilder(model.feature_schema.column_names)
    scores = add_scores(graph, model, null_string)
    probabilities, label = add_prediction(graph, model, scores, labels, null_string)
    graph.add_output("scores", scores, float, [model.n_components])
    graph.add_output("probabilities", probabilities, float, [len(labels)])
    graph.add_output("label", label, labels.dtype, [])
    onnx_model = onnx.helper.make_model(
        graph.build_graph(f"lda-stage {model.model_id}"),
        producer_name="lda-stage",
        producer_version=VERSION,
        ir_version=_IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid(domain, version) for domain, version in _OPSET_VERSIONS.items()],
    )
    metadata = {"model_id": model.model_id, "classes": json.dumps(labels.tolist()), "null_string": null_string}
    onnx.helper.set_model_props(onnx_model, metadata)
    return onnx_model
