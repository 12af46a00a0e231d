"""The plots of the HTML report."""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from lda_stage.report import tables
from lda_stage.report.artifacts import RunArtifacts
from lda_stage.report.svg import Panel, compute_range

GRAY = "#b4b8bf"
# The colorblind-safe Okabe-Ito palette, with its yellow and black replaced by two dark colors.
_BASE_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#5d3a9b", "#4d3b12")
_HISTOGRAM_Y_TITLE = "fraction of the class's rows"
_MAX_BARS = 40
_MAX_PAIR_PLOT_ROWS = 1200
_MAX_JITTERED_VALUES = 24  # a feature with more distinct values is plotted without jitter


class Figure(NamedTuple):
    caption: str
    svg: Markup


class CoefficientBar(NamedTuple):
    feature: str
    coefficient: float
    relative_length: float  # the magnitude of `coefficient` as a fraction of the component's largest


def create_palette(color_count: int) -> list[str]:
    if color_count <= len(_BASE_PALETTE):
        return list(_BASE_PALETTE[:color_count])
    return [f"hsl({(210 + i * 137.5) % 360:.0f},70%,{(42, 58, 30)[i % 3]}%)" for i in range(color_count)]


def get_class_colors(artifacts: RunArtifacts) -> dict[int, str]:
    """Return the color of each highlighted class by class index. All other classes are drawn in `GRAY`."""
    class_indices = artifacts.highlighted_classes
    return dict(zip(class_indices, create_palette(len(class_indices)), strict=True))


def plot_explained_variance(artifacts: RunArtifacts) -> Markup:
    all_ratios = artifacts.model.diagnostics["share"]
    ratios = np.array(all_ratios[:_MAX_BARS])
    positions = np.arange(1, len(ratios) + 1)
    n_components = artifacts.model.n_discriminants
    panel = Panel((0.4, len(ratios) + 0.6), (0, min(1.05, 1.15 * ratios.sum())), width=440, height=300)
    for bars, color in ((slice(n_components), _BASE_PALETTE[0]), (slice(n_components, None), GRAY)):
        x = positions[bars]
        panel.add_rectangles(x - 0.35, x + 0.35, np.zeros(1), ratios[bars], f'fill="{color}"')
    step_edges = np.column_stack([positions - 0.5, positions + 0.5]).ravel()
    panel.add_line(step_edges, ratios.cumsum().repeat(2), 'stroke="#d55e00" stroke-width="2"')
    ticks = [(float(position), str(position)) for position in positions[:: math.ceil(len(positions) / 14)]]
    x_title = "component"
    if len(all_ratios) > len(ratios):
        x_title += f" (the first {len(ratios)} of {len(all_ratios):,})"
    return panel.render_svg(x_title, "ratio (bars) and cumulative (line)", ticks)


def _get_sample_column(artifacts: RunArtifacts, name: str) -> np.ndarray:
    assert artifacts.sample is not None
    return artifacts.sample[name].to_numpy()


def _iterate_sample_splits(artifacts: RunArtifacts) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the caption of each split and the indices of its rows in the sample."""
    if not artifacts.sample:
        return
    for split in artifacts.splits:
        is_in_split = _get_sample_column(artifacts, "held_out") == (split.key == "held_out")
        yield split.display_name.capitalize(), np.flatnonzero(is_in_split)


def _format_component_title(artifacts: RunArtifacts, component: int) -> str:
    if component >= artifacts.model.n_discriminants:
        return f"ld{component + 1} (extra component)"
    if artifacts.model.settings["align"]:
        return f"ld{component + 1}"
    return f"ld{component + 1} ({artifacts.model.explained_variance_ratio[component]:.1%})"


def _add_class_points(
    panel: Panel, artifacts: RunArtifacts, x: np.ndarray, y: np.ndarray, row_indices: np.ndarray, diameter: float
) -> None:
    class_colors = get_class_colors(artifacts)
    class_codes = artifacts.sample_codes[row_indices]
    gray_rows = row_indices[~np.isin(class_codes, list(class_colors))]
    panel.add_points(x[gray_rows], y[gray_rows], GRAY, diameter * 0.8)
    if len(gray_rows):
        diameter *= 1.5
    class_counts = artifacts.model.scatter.counts
    for class_index in sorted(class_colors, key=lambda index: -class_counts[index]):  # rare classes are drawn on top
        class_rows = row_indices[class_codes == class_index]
        panel.add_points(x[class_rows], y[class_rows], class_colors[class_index], diameter)


def _add_decision_regions(panel: Panel, artifacts: RunArtifacts) -> None:
    """Classify a grid by the first two components, and draw each horizontal run of one class as a rectangle."""
    discriminant = artifacts.model.discriminant.truncate_components(2)
    column_count = 240 if len(discriminant.priors) <= 2000 else 60
    row_count = column_count if discriminant.n_components > 1 else 1
    x_edges = np.linspace(*panel.x_range, column_count + 1)
    y_edges = np.linspace(*panel.y_range, row_count + 1)
    centers = np.stack(np.meshgrid((x_edges[1:] + x_edges[:-1]) / 2, (y_edges[1:] + y_edges[:-1]) / 2), axis=-1)
    scores = centers.reshape(-1, 2)[:, : discriminant.n_components]
    predictions = discriminant.classify(scores).reshape(row_count, column_count)
    for class_index, color in get_class_colors(artifacts).items():
        rows, columns = np.nonzero(np.diff(predictions == class_index, axis=1, prepend=False, append=False))
        style = f'class="region" fill="{color}"'
        panel.add_rectangles(
            x_edges[columns[::2]], x_edges[columns[1::2]], y_edges[rows[::2]], y_edges[rows[::2] + 1], style
        )


def _create_histogram_panel(
    artifacts: RunArtifacts, values: np.ndarray, row_indices: np.ndarray, show_regions: bool
) -> Panel:
    x_range = compute_range(values)
    class_colors = get_class_colors(artifacts)
    class_codes = artifacts.sample_codes[row_indices]
    bin_edges = np.linspace(*x_range, int(np.clip(1.5 * np.sqrt(len(values)), 12, 50)))
    groups = [(GRAY, row_indices[~np.isin(class_codes, list(class_colors))])]
    groups += [(color, row_indices[class_codes == class_index]) for class_index, color in class_colors.items()]
    histograms = [
        (color, np.histogram(values[group_rows].clip(*x_range), bin_edges)[0] / len(group_rows))
        for color, group_rows in groups
        if len(group_rows)
    ]
    panel = Panel(x_range, (0, 1.25 * max((heights.max() for _, heights in histograms), default=1)))
    if show_regions:
        _add_decision_regions(panel, artifacts)
    for color, heights in histograms:
        panel.add_rectangles(bin_edges[:-1], bin_edges[1:], np.zeros(1), heights, f'fill="{color}" fill-opacity=".6"')
    return panel


def plot_scores(artifacts: RunArtifacts) -> Iterator[Figure]:
    """Yield each split's scores on the first two components, over the decision regions.

    Without a sample, yield one figure of the class means.
    """
    discriminant = artifacts.model.discriminant.truncate_components(2)
    is_one_dimensional = discriminant.n_components == 1
    labels = [artifacts.class_names[i] for i in artifacts.highlighted_classes]
    centroids = discriminant.centroids[artifacts.highlighted_classes]
    scores = []
    if artifacts.sample:
        scores = [_get_sample_column(artifacts, f"ld{i + 1}") for i in range(discriminant.n_components)]
    margin = 2 * discriminant.within_sd
    class_bounds = np.vstack([discriminant.centroids - margin, discriminant.centroids + margin]).T
    x_title = _format_component_title(artifacts, 0)
    for caption, row_indices in list(_iterate_sample_splits(artifacts)) or [("Class means", np.zeros(0, int))]:
        if scores and is_one_dimensional:
            panel = _create_histogram_panel(artifacts, scores[0], row_indices, show_regions=True)
        else:
            ranges = [compute_range(values) for values in scores or class_bounds]
            panel = Panel(ranges[0], (0, 1) if is_one_dimensional else ranges[1])
            _add_decision_regions(panel, artifacts)
            if scores:
                diameter = 6 if len(row_indices) < 400 else 4
                _add_class_points(panel, artifacts, scores[0], scores[1], row_indices, diameter)
        if is_one_dimensional:
            staggered_y = (0.96 - 0.05 * (np.arange(len(labels)) % 3)) * panel.y_range[1]
            panel.add_labels(centroids[:, 0], staggered_y, labels)
            yield Figure(caption, panel.render_svg(x_title, _HISTOGRAM_Y_TITLE))
        else:
            panel.add_labels(centroids[:, 0], centroids[:, 1], labels)
            yield Figure(caption, panel.render_svg(x_title, _format_component_title(artifacts, 1)))


def plot_pca_comparison(artifacts: RunArtifacts) -> Iterator[Figure]:
    """Yield the sample on the first LDA components and on the first principal components, if those are stored."""
    if not artifacts.sample or "pc1" not in artifacts.sample.column_names:
        return
    row_indices = np.arange(len(artifacts.sample))
    captions = {
        "ld": "LDA: the components of maximum class separation",
        "pc": "PCA: the components of maximum variance",
    }
    if "pca" in (artifacts.evaluation or {}):  # format 1 stored the PCA of unstandardized features
        captions["pc"] += ", standardized"

    def get_scores(prefix: str, number: int) -> np.ndarray:
        scores = _get_sample_column(artifacts, f"{prefix}{number}")
        return scores - scores.mean() if prefix == "pc" else scores

    for prefix, caption in captions.items():
        x = get_scores(prefix, 1)
        if artifacts.model.n_components == 1:
            panel = _create_histogram_panel(artifacts, x, row_indices, show_regions=False)
            yield Figure(caption, panel.render_svg(f"{prefix}1", _HISTOGRAM_Y_TITLE))
        else:
            y = get_scores(prefix, 2)
            panel = Panel(compute_range(x), compute_range(y))
            _add_class_points(panel, artifacts, x, y, row_indices, 6 if len(row_indices) < 400 else 4)
            yield Figure(caption, panel.render_svg(f"{prefix}1", f"{prefix}2"))


def _add_jitter(values: np.ndarray, seed: int) -> np.ndarray:
    """Add uniform noise to `values` if it has few distinct values, whose points would overlap."""
    distinct_values = np.unique(values)
    if not 1 < len(distinct_values) <= _MAX_JITTERED_VALUES:
        return values
    return values + np.median(np.diff(distinct_values)) * np.random.default_rng(seed).uniform(-0.25, 0.25, len(values))


def plot_feature_pairs(artifacts: RunArtifacts) -> Iterator[Markup]:
    if not artifacts.sample:
        return
    names = [name for name in artifacts.sample.column_names if name.startswith("feature:")]
    for x_name, y_name in combinations(names, 2):
        x = _add_jitter(_get_sample_column(artifacts, x_name), seed=names.index(x_name))
        y = _add_jitter(_get_sample_column(artifacts, y_name), seed=names.index(y_name))
        # The sample is sorted by class and random within each class, so a stride yields a stratified subsample.
        row_indices = np.arange(0, len(x), math.ceil(len(x) / _MAX_PAIR_PLOT_ROWS))
        panel = Panel(compute_range(x), compute_range(y), width=340, height=280)
        _add_class_points(panel, artifacts, x, y, row_indices, 4.5 if len(row_indices) < 400 else 3)
        yield panel.render_svg(x_name.removeprefix("feature:"), y_name.removeprefix("feature:"))


def compute_coefficient_bars(artifacts: RunArtifacts) -> Iterator[tuple[str, list[CoefficientBar]]]:
    """Yield the name and the largest standardized coefficients of each of the first two components."""
    model = artifacts.model
    for component, coefficients in enumerate(
        np.array(model.diagnostics["standardized"]).T[: min(model.n_discriminants, 2)]
    ):
        order = np.argsort(-np.abs(coefficients[model.retained_indices]), kind="stable")
        feature_indices = model.retained_indices[order[: tables.MAX_FEATURES]]
        max_coefficient = coefficients[feature_indices[0]]
        bars = [
            CoefficientBar(model.features[index], coefficients[index], abs(coefficients[index] / max_coefficient))
            for index in feature_indices
        ]
        yield f"ld{component + 1}", bars
