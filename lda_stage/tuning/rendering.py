"""Rendering of a `Tuning` as text and as an HTML page."""

from collections.abc import Iterator
from itertools import batched, groupby
from typing import TYPE_CHECKING

import numpy as np

from lda_stage.config.metric_names import LOSS_METRICS, MetricName
from lda_stage.errors import format_count
from lda_stage.report.formatting import METRIC_TITLES, Table, format_metric, format_percent
from lda_stage.tuning.scoring import orient_score

if TYPE_CHECKING:
    from lda_stage.report.plots import Figure
    from lda_stage.report.svg import Range, Tick
    from lda_stage.tuning.result import Setting, Tuning

_MAX_TEXT_COLUMNS = 10  # shrinkages in one text table
_MAX_POINTS_PER_CURVE = 30  # a longer curve is drawn without markers
_MAX_LINEAR_COMPONENTS = 16  # more components are plotted on a log scale
_PERCENTAGE_METRICS = ("accuracy", "balanced_accuracy")
_CONFIG_INSTRUCTION = "To use the best setting, add these keys to the fit section of the config:"


def _group_by_shrinkage(settings: list[Setting]) -> dict[str, list[Setting]]:
    groups = groupby(settings, key=lambda setting: setting.formatted_shrinkage)
    return {shrinkage: list(group) for shrinkage, group in groups}


def _group_by_basis(settings: list[Setting]) -> dict[str, list[Setting]]:
    return {basis: list(group) for basis, group in groupby(settings, key=lambda setting: setting.basis)}


def _has_expansion(tuning_result: Tuning) -> bool:
    """Return whether any setting of `tuning_result.grid` has a nonlinear basis."""
    return any(setting.basis != "linear" for setting in tuning_result.grid)


def _format_setting(setting: Setting, tuning_result: Tuning) -> str:
    description = f"{format_count(setting.components, 'component')} with shrinkage {setting.formatted_shrinkage}"
    return f"{description} and the {setting.basis} basis" if _has_expansion(tuning_result) else description


def _format_score(setting: Setting, metric: MetricName) -> str:
    error = setting.standard_error or 0
    formatted_error = f"{100 * error:.2f} points" if metric in _PERCENTAGE_METRICS else f"{error:.4f}"
    return f"{format_metric(metric, setting.score)} (standard error {formatted_error})"


def _describe_baseline(metric: MetricName) -> str:
    return "majority-class baseline" if metric == "accuracy" else "baseline without features"


def _describe_method(tuning_result: Tuning) -> str:
    rows = f"{tuning_result.rows:,} rows"
    if tuning_result.classified != tuning_result.rows:
        rows = f"{tuning_result.classified:,} of {rows}, sampled at random,"
    folds = f"{tuning_result.folds:,} folds, by {tuning_result.folds_by}"
    return f"Each of {rows} was classified by a model fitted without its fold: {folds}."


def _summarize_tuning(tuning_result: Tuning) -> list[str]:
    metric = tuning_result.metric
    accuracy_clause = "" if metric == "accuracy" else f" and accuracy {format_percent(tuning_result.best.accuracy)}"
    paragraphs = [
        f"Best: {_format_setting(tuning_result.best, tuning_result)}, with "
        f"{METRIC_TITLES[metric]} {_format_score(tuning_result.best, metric)}"
        f"{accuracy_clause}. The {_describe_baseline(metric)} is {format_metric(metric, tuning_result.baseline_score)}."
    ]
    if tuning_result.best != tuning_result.highest:
        basis_clause = "the simplest basis and " if tuning_result.best.basis != tuning_result.highest.basis else ""
        paragraphs.append(
            f"That is {basis_clause}the fewest components within one standard error of the "
            f"{_describe_best_score(metric)}: "
            f"{_format_score(tuning_result.highest, metric)}, for "
            f"{_format_setting(tuning_result.highest, tuning_result)}."
        )
    return paragraphs


def _describe_best_score(metric: MetricName) -> str:
    return f"{'lowest' if metric in LOSS_METRICS else 'highest'} {METRIC_TITLES[metric]}"


def _build_notes(tuning_result: Tuning) -> list[str]:
    notes = []
    for basis, basis_settings in _group_by_basis(tuning_result.grid).items():
        settings_by_error: dict[str, list[Setting]] = {}
        for setting in basis_settings:
            if setting.error:
                settings_by_error.setdefault(setting.error, []).append(setting)
        all_component_counts = {setting.components for setting in basis_settings}
        basis_clause = f" with the {basis} basis" if _has_expansion(tuning_result) else ""
        for error, settings in settings_by_error.items():
            subject = "Shrinkage " + ", ".join(dict.fromkeys(setting.formatted_shrinkage for setting in settings))
            component_counts = {setting.components for setting in settings}
            if component_counts != all_component_counts:
                subject += f" and {min(component_counts):,} components or more"
            notes.append(f"{subject} cannot be fitted{basis_clause}. {error}")
    return notes + tuning_result.notes


def _build_score_table(tuning_result: Tuning, columns: dict[str, list[Setting]], best_setting: Setting | None) -> Table:
    """Return the scores of the settings in `columns`, which have one basis, with an asterisk before that of
    `best_setting`.
    """

    def format_cell(setting: Setting) -> str:
        marker = "*" if setting == best_setting else ""
        return marker + format_metric(tuning_result.metric, setting.score)

    setting_rows = list(zip(*columns.values(), strict=True))
    rows = [[f"{row[0].components:,}", *map(format_cell, row)] for row in setting_rows]
    has_best = any(best_setting in settings for settings in columns.values())
    note = "* marks the best setting." if has_best else ""
    metric_title = METRIC_TITLES[tuning_result.metric]
    basis_clause = f" of the {setting_rows[0][0].basis} basis," if _has_expansion(tuning_result) else ""
    title = f"{metric_title[0].upper()}{metric_title[1:]}{basis_clause} by components (rows) and shrinkage (columns)"
    return Table(title, ["components", *columns], rows, note)


def render_text(tuning_result: Tuning) -> str:
    from lda_stage.report.console import TextReport

    report = TextReport()
    report.add_line(_describe_method(tuning_result))
    for settings in _group_by_basis(tuning_result.grid).values():
        for column_batch in batched(_group_by_shrinkage(settings).items(), _MAX_TEXT_COLUMNS):
            report.add_table(_build_score_table(tuning_result, dict(column_batch), tuning_result.best))
    for section in (_build_notes(tuning_result), _summarize_tuning(tuning_result)):
        if section:
            report.add_line()
        for paragraph in section:
            report.add_line(paragraph)
    report.add_line(_CONFIG_INSTRUCTION)
    return f"{report}\n\n{tuning_result.lines}"


def render_page(tuning_result: Tuning) -> str:
    from lda_stage.report.page import render_template
    from lda_stage.report.plots import create_palette

    curves = _select_curves(tuning_result)
    min_score = min(
        orient_score(setting.score, tuning_result.metric) for setting in tuning_result.grid if not setting.error
    )
    threshold, max_score = _get_standard_error_band(tuning_result)

    def get_cell_style(setting: Setting) -> tuple[str, float]:
        """Return the CSS class and the background intensity, from 0 to 1."""
        if setting.score is None:
            return "zero", 0
        score = orient_score(setting.score, tuning_result.metric)
        intensity = ((score - min_score) / (max_score - min_score or 1)) ** 4
        if setting == tuning_result.best:
            return "best", intensity
        return "near" if score >= threshold else "", intensity

    tables = []
    for settings in _group_by_basis(tuning_result.grid).values():
        columns = _group_by_shrinkage(settings)
        cell_styles = [list(map(get_cell_style, row)) for row in zip(*columns.values(), strict=True)]
        tables.append((_build_score_table(tuning_result, columns, None), cell_styles))
    return render_template(
        "tuning.html",
        tuning=tuning_result,
        config_instruction=_CONFIG_INSTRUCTION,
        method=_describe_method(tuning_result),
        summary=_summarize_tuning(tuning_result),
        notes=_build_notes(tuning_result),
        metric_title=METRIC_TITLES[tuning_result.metric],
        top_description=_describe_best_score(tuning_result.metric),
        legend=list(zip(curves, create_palette(len(curves)), strict=True)),
        plots=list(_plot_scores(tuning_result, list(curves.values()))),
        tables=tables,
    )


def _select_curves(tuning_result: Tuning) -> dict[str, list[Setting]]:
    """Return the settings to plot, by legend entry: each shrinkage or, with several bases, the best per basis."""
    settings_by_basis = _group_by_basis([setting for setting in tuning_result.grid if not setting.error])
    curves = {}
    for basis, settings in settings_by_basis.items():
        top_setting = max(settings, key=lambda setting: orient_score(setting.score, tuning_result.metric))
        plotted_setting = tuning_result.best if tuning_result.best.basis == basis else top_setting
        for shrinkage, curve in _group_by_shrinkage(settings).items():
            if len(settings_by_basis) == 1:
                curves[f"shrinkage {shrinkage}"] = curve
            elif plotted_setting in curve:
                curves[f"{basis}, shrinkage {shrinkage}"] = curve
    return curves


def _get_standard_error_band(tuning_result: Tuning) -> Range:
    """Return the best oriented score minus its standard error, and that score."""
    max_score = orient_score(tuning_result.highest.score, tuning_result.metric)
    return max_score - (tuning_result.highest.standard_error or 0), max_score


def _compute_score_ranges(tuning_result: Tuning, min_score: float) -> dict[str, Range]:
    """Return the oriented score range of each plot by caption: the full range and, if much narrower, its upper end."""
    threshold, max_score = _get_standard_error_band(tuning_result)
    baseline = orient_score(tuning_result.baseline_score, tuning_result.metric)
    full_range = min(min_score, threshold, baseline), max(max_score, baseline)
    ranges = {"All settings": full_range}
    zoom_minimum = max(max_score - max(6 * (max_score - threshold), 0.01), min(min_score, threshold))
    if max_score - zoom_minimum < 0.6 * np.ptp(full_range):
        ranges["The best scores, enlarged"] = min(zoom_minimum, threshold), max_score
    return ranges


def _select_ticks(positions: np.ndarray, labels: list[str]) -> list[Tick]:
    """Return ticks at the ascending `positions`, from right to left, omitting ticks whose labels would overlap."""
    ticks: list[Tick] = []
    for position, label in zip(positions[::-1], labels[::-1], strict=True):
        if not ticks or ticks[-1][0] - position > np.ptp(positions) / 15:
            ticks.append((position, label))
    return ticks


def _plot_scores(tuning_result: Tuning, curves: list[list[Setting]]) -> Iterator[Figure]:
    """Yield plots of the score against the component count or, if that count is constant, against the curves."""
    from lda_stage.report.plots import GRAY, Figure, create_palette
    from lda_stage.report.svg import Panel

    all_settings = [setting for curve in curves for setting in curve]
    component_counts = sorted({setting.components for setting in all_settings})
    is_by_curve = len(component_counts) == 1
    compares_bases = len({setting.basis for setting in all_settings}) > 1
    is_log_scale = component_counts[-1] > _MAX_LINEAR_COMPONENTS
    if is_by_curve:
        x_title = "basis" if compares_bases else "shrinkage"
        axis_settings = all_settings
    else:
        x_title = "components, on a log scale" if is_log_scale else "components"
        setting_by_count = {setting.components: setting for setting in all_settings}
        axis_settings = [setting_by_count[count] for count in component_counts]
    metric = tuning_result.metric
    scale = 100 if metric in _PERCENTAGE_METRICS else 1
    oriented_scale = -scale if metric in LOSS_METRICS else scale
    y_title = METRIC_TITLES[metric] + (", %" if metric in _PERCENTAGE_METRICS else "")
    band_bottom, band_top = np.sort(oriented_scale * np.array(_get_standard_error_band(tuning_result)))
    baseline = scale * tuning_result.baseline_score
    oriented_scores = {setting: orient_score(setting.score, metric) for setting in all_settings}

    def compute_y_coordinates(settings: list[Setting]) -> np.ndarray:
        return scale * np.array([setting.score for setting in settings], float)

    def format_tick(setting: Setting) -> str:
        if is_by_curve:
            return setting.basis if compares_bases else setting.formatted_shrinkage
        return str(setting.components)

    def compute_x_coordinates(settings: list[Setting]) -> np.ndarray:
        if is_by_curve:
            return np.array([i for i, curve in enumerate(curves) if curve[0] in settings], float)
        x = np.array([setting.components for setting in settings], float)
        return np.log2(x) if is_log_scale else x

    for caption, (y_min, y_max) in _compute_score_ranges(tuning_result, min(oriented_scores.values())).items():
        min_components = min(setting.components for setting, score in oriented_scores.items() if score >= y_min)
        visible_settings = axis_settings[max(component_counts.index(min_components) - 1, 0) :]
        positions = compute_x_coordinates(visible_settings)
        labels = list(map(format_tick, visible_settings))
        x_margin = 0.05 * np.ptp(positions) or 1
        y_margin = 0.07 * (y_max - y_min) or 0.005
        x_range = positions[0] - x_margin, positions[-1] + x_margin
        y_limits = oriented_scale * (y_min - y_margin), oriented_scale * (y_max + y_margin)
        y_range = min(y_limits), max(y_limits)
        panel = Panel(x_range, y_range)
        band_style = f'fill="{GRAY}" fill-opacity=".35"'
        panel.add_rectangles(np.array(x_range[:1]), np.array(x_range[1:]), band_bottom, band_top, band_style)
        if y_range[0] < baseline < y_range[1]:
            panel.add_line(np.array(x_range), np.full(2, baseline), 'stroke="#59616e" stroke-dasharray="5 4"')
            label_y = float(panel.to_pixel_y(baseline)) - 5
            panel.add_text(panel.right - 6, label_y, _describe_baseline(metric), 'class="tick end"')
        for curve, color in zip(curves, create_palette(len(curves)), strict=True):
            x = compute_x_coordinates(curve)
            y = compute_y_coordinates(curve)
            panel.add_line(x, y, f'stroke="{color}" stroke-width="1.8"')
            if len(curve) <= _MAX_POINTS_PER_CURVE:
                is_visible = (y >= y_range[0]) & (y <= y_range[1])
                panel.add_points(x[is_visible], y[is_visible], color, 10 if is_by_curve else 6)
        panel.add_circle(compute_x_coordinates([tuning_result.best])[0], compute_y_coordinates([tuning_result.best])[0])
        yield Figure(caption, panel.render_svg(x_title, y_title, _select_ticks(positions, labels)))
