"""Detection of the operations that make the row order of a Dask collection irreproducible.

The row order of a shuffle depends on task scheduling. That of a join also depends on the optimizer, which partitions
the input differently for each column selection. Dask has no public API for either property, so this module inspects
its private expression classes. An expression of an unknown class counts as unordered.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dask.core import get_deps
from dask.task_spec import Task


@dataclass(frozen=True)
class RowOrder:
    """Operations are identified by their Dask token, which is only compared for equality."""

    unordered_operations: frozenset[str] = frozenset()  # those nearest to the output
    sampling_operations: frozenset[str] = frozenset()  # seeded per partition, so other partitions give other rows
    depends_on_partitioning: bool = False  # the optimized graph may return other rows than the unoptimized graph


def analyze_array(array: Any) -> RowOrder:
    """Array operations define every position, but a root layer can contain the whole graph of a converted DataFrame."""
    graph = array.__dask_graph__()
    root_names = (name for name, dependencies in graph.dependencies.items() if not dependencies)
    return RowOrder(frozenset(name for name in root_names if _may_shuffle(graph.layers[name])))


def analyze_frame(frame: Any) -> RowOrder:
    """Traverse the physical plan of a DataFrame or Series, from the output to the first unordered operations."""
    from dask.dataframe.dask_expr import _expr as expressions
    from dask.dataframe.dask_expr.io import IO, FromGraph

    unordered_operations, sampling_operations = set(), set()
    depends_on_partitioning = False
    visited_tokens = set()
    stack = [frame.expr.lower_completely()]
    while stack:
        expression = stack.pop()
        token = expression._name
        if token in visited_tokens:
            continue
        visited_tokens.add(token)
        if isinstance(expression, FromGraph | expressions.DelayedsExpr | expressions._DelayedExpr):
            if _may_shuffle(expression.__dask_graph__()):
                unordered_operations.add(token)
            continue
        if not _is_order_deterministic(expression):
            unordered_operations.add(token)
            continue
        if isinstance(expression, expressions.Sample | expressions.Split):
            sampling_operations.add(token)
            depends_on_partitioning = True
        elif not isinstance(expression, expressions.Elemwise | expressions.Filter | IO):
            depends_on_partitioning = True
        stack.extend(_get_row_dependencies(expression))
    return RowOrder(frozenset(unordered_operations), frozenset(sampling_operations), depends_on_partitioning)


def _is_order_deterministic(expression: Any) -> bool:
    """Return whether the row order of `expression` follows from the row order of its dependencies."""
    from dask.dataframe.dask_expr import _concat, _cumulative, _merge, _repartition
    from dask.dataframe.dask_expr import _expr as expressions

    if isinstance(expression, _merge.BlockwiseMerge):  # pandas preserves the order of the left keys in these joins
        return expression.right.npartitions == 1 and expression.how in ("inner", "left")
    return isinstance(
        expression,
        expressions.Blockwise
        | expressions.Partitions
        | expressions.CreateOverlappingPartitions
        | _concat.StackPartition
        | _cumulative.CumulativeFinalize
        | _repartition.Repartition,
    )


def _get_row_dependencies(expression: Any) -> list[Any]:
    """Return the dependencies of `expression` except broadcast operands, such as the mean in `x - x.mean()`."""
    dependencies = expression.dependencies()
    if len(dependencies) < 2:
        return dependencies
    return [
        dependency
        for index, dependency in enumerate(dependencies)
        if not _is_broadcast(dependency, expression, is_first_operand=index == 0)
    ]


def _is_broadcast(dependency: Any, expression: Any, is_first_operand: bool) -> bool:
    from dask.dataframe.dask_expr._expr import Elemwise, Filter

    if not isinstance(expression, Elemwise | Filter) or dependency.npartitions > 1:
        return False
    return dependency.ndim == 0 or (dependency.ndim < expression.ndim and not is_first_operand)


def _may_shuffle(graph: Mapping[Any, Any]) -> bool:
    """Return whether a graph without expressions has the topology of a shuffle or a join.

    Those combine the results of several tasks, and either send one result to several tasks or have a single output.
    """
    tasks = dict(graph)
    if any(map(_contains_join, tasks.values())):
        return True
    dependencies, dependents = get_deps(tasks)
    has_fan_in = any(len(keys) > 1 for keys in dependencies.values())
    has_fan_out = any(len(keys) > 1 for keys in dependents.values())
    output_count = sum(not keys for keys in dependents.values())
    return has_fan_in and (has_fan_out or output_count == 1)


def _contains_join(node: Any) -> bool:
    """Return whether a task joins DataFrames. Fusion moves a join from the topology into a subgraph argument."""
    joins = sys.modules.get("dask.dataframe.multi")  # importing it would require pandas, which arrays do not require
    if joins is None or not isinstance(node, Task):
        return False
    if node.func is joins.merge_chunk:
        return True
    subgraphs = (argument for argument in node.args if isinstance(argument, dict))
    return any(_contains_join(task) for subgraph in subgraphs for task in subgraph.values())
