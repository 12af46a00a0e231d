"""The terms of a basis as ONNX nodes. This translates `Basis.compute_terms`."""

from onnx import TensorProto

from lda_stage.features.basis import MIN_EXPONENT, Basis
from lda_stage.onnx.categories import add_lookup
from lda_stage.onnx.graph import GraphBuilder


def add_terms(graph: GraphBuilder, basis: Basis, values: str | None, null_string: str) -> str:
    """Return the (N, n_terms) terms. `values` (N, n_numeric) is not imputed, and is None without numeric features."""
    linear_values = []
    terms = []
    if values:
        is_finite = graph.add_is_finite(values)
        imputed_values = graph.add_node("Where", is_finite, values, basis.fill_values)
        if len(basis.linear_features):
            deviations = graph.add_node("Sub", imputed_values, basis.fill_values)
            linear_values.append(graph.add_node("Gather", deviations, basis.linear_features, axis=1))
        if len(basis.ramp_features):
            terms.append(_add_ramps(graph, basis, imputed_values))
        if len(basis.missing_features):
            is_missing = graph.add_node("Not", graph.add_node("Gather", is_finite, basis.missing_features, axis=1))
            terms.append(graph.add_node("Cast", is_missing, to=TensorProto.DOUBLE))
    if len(basis.centers):
        terms.append(_add_kernels(graph, basis, linear_values + terms, null_string))
    return graph.add_node("Concat", *terms, axis=1)


def _add_ramps(graph: GraphBuilder, basis: Basis, imputed_values: str) -> str:
    offsets = graph.add_node(
        "Sub", graph.add_node("Gather", imputed_values, basis.ramp_features, axis=1), basis.ramp_lower
    )
    fractions = graph.add_node("Div", offsets, basis.ramp_upper - basis.ramp_lower)
    return graph.add_node("Clip", fractions, 0.0, 1.0)


def _add_kernels(graph: GraphBuilder, basis: Basis, inputs: list[str], null_string: str) -> str:
    """Return the (N, n_centers) kernels. The columns of `inputs` match the rows of `basis.coordinate_weights`."""
    summands = [
        add_lookup(graph, column, lookup, null_string)
        for column, lookup in zip(basis.categorical, basis.coordinate_lookups, strict=True)
    ]
    if inputs:
        summands.append(graph.add_node("MatMul", graph.add_node("Concat", *inputs, axis=1), basis.coordinate_weights))
    coordinates = graph.add_node("Sum", *summands)
    powers = graph.add_node("Concat", graph.add_node("Mul", coordinates, coordinates), coordinates, axis=1)
    products = graph.add_node("MatMul", powers, basis.exponent_weights[:-1])
    exponents = graph.add_node("Add", products, basis.exponent_weights[-1])
    is_significant = graph.add_node("Greater", exponents, MIN_EXPONENT)  # false for the NaN of an overflow
    return graph.add_node("Exp", graph.add_node("Where", is_significant, exponents, MIN_EXPONENT))
