"""The parts of `show` and the report that describe the input columns of a model with a basis."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from markupsafe import Markup

from lda_stage.model import Model
from lda_stage.report.formatting import Table, format_number, format_percent
from lda_stage.report.plots import GRAY, CoefficientBar, create_palette
from lda_stage.report.svg import Panel, Tick
from lda_stage.report.tables import MAX_FEATURES, describe_truncation

_MAX_CURVES = 12
_TEXT_POINT_COUNT = 5
_MAX_PLOTTED_CATEGORIES = 10
_MAX_TICK_CHARACTERS = 28  # of all labels of a horizontal axis


def _get_effects(model: Model) -> list[dict[str, Any]]:
    return model.diagnostics.get("effects", [])


def _has_kernels(model: Model) -> bool:
    return bool(model.basis and len(model.basis.centers))


def build_importance_table(model: Model) -> Table:
    effects = _get_effects(model)
    keys = ["importance", "interactions"] if _has_kernels(model) else ["importance"]
    rows = [[effect["feature"], *(format_percent(effect[key]) for key in keys)] for effect in effects[:MAX_FEATURES]]
    note = describe_truncation(len(rows), len(effects), "most important", "model.json")
    note += "Importance is the variance of a feature's contribution to the scores, as a fraction of the sum."
    if _has_kernels(model):
        note += " It includes the feature's estimated part of the interactions."
    note += f" There are no p-values, because {model.diagnostics['tests_do_not_hold']}."
    return Table("Features", ["feature", *keys], rows, note)


def _get_curves(model: Model) -> list[dict[str, Any]]:
    """Return the most important of the effects that have a curve. A vector or a constant has none."""
    return [effect for effect in _get_effects(model) if effect.get("effects")][:_MAX_CURVES]


def describe_curves(model: Model) -> str:
    note = "A curve is the amount that a feature adds to a score. It is constant outside the range shown."
    if _has_kernels(model):
        interaction_fraction = sum(effect["interactions"] for effect in _get_effects(model))
        note += f" The curves omit the interactions, which are {interaction_fraction:.0%} of the importance."
    return note


def build_curve_table(model: Model) -> Table | None:
    """Return a few points of each curve of the first component."""
    rows = []
    for curve in _get_curves(model):
        values = np.array(curve["effects"])[:, 0]
        names = curve.get("categories") or list(map(format_number, curve["knots"]))
        order = np.argsort(values, kind="stable") if "categories" in curve else np.arange(len(values))
        positions = np.linspace(0, len(values) - 1, _TEXT_POINT_COUNT).round().astype(int)
        is_extreme = np.isin(order, [values.argmin(), values.argmax()])
        points = [(names[index], values[index]) for index in order[np.union1d(positions, np.flatnonzero(is_extreme))]]
        if "missing_effect" in curve:
            points.append(("missing", curve["missing_effect"][0]))
        rows.append([curve["feature"], "  ".join(f"{name}: {value:+.2f}" for name, value in points)])
    if not rows:
        return None
    return Table("Fitted curves", ["feature", "value: contribution to ld1"], rows, describe_curves(model), 2)


def get_curve_legend(model: Model) -> list[tuple[str, str]]:
    curves = _get_curves(model)
    colors = create_palette(len(curves[0]["effects"][0])) if curves else []
    return [(f"ld{number}", color) for number, color in enumerate(colors, 1)]


def plot_curves(model: Model) -> list[Markup]:
    colors = [color for _, color in get_curve_legend(model)]
    return [_plot_curve(curve, colors) for curve in _get_curves(model) if "knots" in curve]


def compute_category_bars(model: Model) -> Iterator[tuple[str, list[CoefficientBar]]]:
    """Yield a caption and the largest contributions to the first component, for each categorical column."""
    for curve in _get_curves(model):
        if "categories" not in curve:
            continue
        values = np.array(curve["effects"])[:, 0]
        largest_indices = np.argsort(-np.abs(values), kind="stable")[:_MAX_PLOTTED_CATEGORIES]
        max_value = abs(values[largest_indices[0]]) or 1.0
        bars = [
            CoefficientBar(curve["categories"][index], values[index], abs(values[index]) / max_value)
            for index in largest_indices[np.argsort(-values[largest_indices], kind="stable")]
        ]
        truncation = f" (largest {len(bars)} of {len(values):,})" if len(bars) < len(values) else ""
        yield f"{curve['feature']} on ld1{truncation}", bars


def _select_ticks(labels: list[str]) -> list[Tick]:
    """Return evenly spaced ticks of `labels`, as many as fit."""
    tick_count = max(_MAX_TICK_CHARACTERS // (max(map(len, labels)) + 1), 2)
    stride = -(-len(labels) // tick_count)
    return [(float(index), labels[index]) for index in range((len(labels) - 1) % stride // 2, len(labels), stride)]


def _plot_curve(curve: dict[str, Any], colors: list[str]) -> Markup:
    """The knots are quantiles. Even spacing prevents the knots of a skewed feature from clustering at one edge."""
    effects = np.array(curve["effects"])
    missing_effect = np.array(curve.get("missing_effect", []))
    all_values = np.concatenate([effects.ravel(), missing_effect, [0]])
    margin = 0.06 * np.ptp(all_values) or 1.0
    last_position = len(effects) - 1
    missing_position = 1.25 * last_position
    x_range = (-0.08 * last_position, (1.4 if len(missing_effect) else 1.08) * last_position)
    panel = Panel(x_range, (all_values.min() - margin, all_values.max() + margin), width=340, height=240)
    panel.add_line(np.array(x_range), np.zeros(2), f'stroke="{GRAY}" stroke-dasharray="4 3"')
    for values, color in zip(effects.T, colors, strict=True):
        panel.add_line(np.arange(len(effects)), values, f'stroke="{color}" stroke-width="2"')
    for value, color in zip(missing_effect, colors, strict=False):
        panel.add_points(np.array([missing_position]), np.array([value]), color, 7)
    ticks = _select_ticks([format_number(knot, 3) for knot in curve["knots"]])
    if len(missing_effect):
        ticks.append((missing_position, "missing"))
    return panel.render_svg(curve["feature"], "contribution", ticks)
