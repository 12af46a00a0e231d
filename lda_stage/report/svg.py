"""A plot with x and y axes, rendered as inline SVG. Labels are text elements, so browser fonts cover any script."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from markupsafe import Markup, escape

Range = tuple[float, float]
Tick = tuple[float, str]  # the position in data coordinates, and the label


def compute_range(values: np.ndarray) -> Range:
    """Return axis limits for `values`, with a margin and without extreme outliers."""
    values = values[np.isfinite(values)]
    quantiles = np.quantile(values, [0, 0.005, 0.995, 1]).tolist() if len(values) else [0.0] * 4
    minimum, lower_quantile, upper_quantile, maximum = quantiles
    if upper_quantile > lower_quantile:
        quantile_range = upper_quantile - lower_quantile
        minimum = max(minimum, lower_quantile - quantile_range)
        maximum = min(maximum, upper_quantile + quantile_range)
    margin = 0.06 * (maximum - minimum) or max(abs(minimum) * 1e-6, 0.5)
    return minimum - margin, maximum + margin


def _compute_ticks(limits: Range, max_intervals: int) -> list[Tick]:
    minimum, maximum = limits
    power_of_ten = 10 ** math.floor(math.log10((maximum - minimum) / max_intervals))
    candidate_steps = (power_of_ten * factor for factor in (1, 2, 5, 10, 20))
    step = next(step for step in candidate_steps if (maximum - minimum) / step <= max_intervals)
    max_exponent = math.floor(math.log10(max(abs(minimum), abs(maximum))))
    digits = max(max_exponent - math.floor(math.log10(step)) + 1, 4)
    multiples = range(math.ceil(minimum / step), math.floor(maximum / step) + 1)
    return [(i * step, f"{i * step:.{digits}g}") for i in multiples]


def _truncate_label(label: str, max_length: int) -> str:
    """Replace the middle of `label` by an ellipsis if it is longer than `max_length`."""
    return label if len(label) <= max_length else f"{label[: max_length // 2]}…{label[1 - max_length // 2 :]}"


class Panel:
    """One plot. Positions are in data coordinates unless stated otherwise, and `style` contains SVG attributes."""

    def __init__(self, x_range: Range, y_range: Range, width: int = 520, height: int = 400) -> None:
        self.x_range = x_range
        self.y_range = y_range
        self._width = width
        self._height = height
        # The edges of the plotting area, in pixels.
        self.left = 56
        self.right = width - 10
        self.top = 8
        self.bottom = height - 40
        self._clipped_elements: list[str] = []
        self._overlay_elements: list[str] = []

    def to_pixel_x(self, x: np.ndarray | float) -> np.ndarray:
        minimum, maximum = self.x_range
        return self.left + (np.asarray(x) - minimum) / (maximum - minimum) * (self.right - self.left)

    def to_pixel_y(self, y: np.ndarray | float) -> np.ndarray:
        minimum, maximum = self.y_range
        return self.bottom - (np.asarray(y) - minimum) / (maximum - minimum) * (self.bottom - self.top)

    def _add_path(self, commands: Iterable[str], style: str) -> None:
        self._clipped_elements.append(f'<path d="{"".join(commands)}" {style}/>')

    def add_rectangles(
        self, x_min: np.ndarray, x_max: np.ndarray, y_min: np.ndarray, y_max: np.ndarray, style: str
    ) -> None:
        edges = np.broadcast_arrays(
            self.to_pixel_x(x_min), self.to_pixel_x(x_max), self.to_pixel_y(y_min), self.to_pixel_y(y_max)
        )
        commands = (
            f"M{left:.1f} {bottom:.1f}H{right:.1f}V{top:.1f}H{left:.1f}Z"
            for left, right, bottom, top in zip(*edges, strict=True)
        )
        self._add_path(commands, style)

    def add_line(self, x: np.ndarray, y: np.ndarray, style: str) -> None:
        pixels = zip(self.to_pixel_x(x), self.to_pixel_y(y), strict=True)
        points = " ".join(f"{pixel_x:.1f} {pixel_y:.1f}" for pixel_x, pixel_y in pixels)
        self._add_path([f"M{points}"], f'fill="none" {style}')

    def add_points(self, x: np.ndarray, y: np.ndarray, color: str, diameter: float) -> None:
        """Draw each point as a zero-length line with round caps, the most compact SVG. Outliers are clipped."""
        pixel_xs = self.to_pixel_x(np.clip(x, *self.x_range)).tolist()
        pixel_ys = self.to_pixel_y(np.clip(y, *self.y_range)).tolist()
        commands = (f"M{pixel_x:.1f} {pixel_y:.1f}h0" for pixel_x, pixel_y in zip(pixel_xs, pixel_ys, strict=True))
        self._add_path(commands, f'class="dots" stroke="{color}" stroke-width="{diameter}"')

    def add_circle(self, x: float, y: float) -> None:
        center = f'cx="{self.to_pixel_x(x):.1f}" cy="{self.to_pixel_y(y):.1f}"'
        self._overlay_elements.append(f'<circle {center} r="9" fill="none" stroke="#1d2129" stroke-width="2"/>')

    def add_text(self, pixel_x: float, pixel_y: float, text: str, style: str = "") -> None:
        self._overlay_elements.append(f'<text x="{pixel_x:.1f}" y="{pixel_y:.1f}" {style}>{escape(text)}</text>')

    def add_labels(self, x: np.ndarray, y: np.ndarray, labels: Sequence[str]) -> None:
        """Label the points (`x`, `y`), omitting any label that would overlap an earlier one."""
        bounding_boxes: list[tuple[float, float, float]] = []
        pixel_xs = self.to_pixel_x(x).tolist()
        pixel_ys = self.to_pixel_y(y).tolist()
        for pixel_x, pixel_y, label in zip(pixel_xs, pixel_ys, labels, strict=True):
            label = _truncate_label(label, 24)
            half_width = 2 + sum(3.3 if character.isascii() else 6 for character in label)
            pixel_x = min(max(pixel_x, self.left + half_width), self.right - half_width)
            pixel_y = min(max(pixel_y + 4, self.top + 12), self.bottom - 3)
            if all(
                abs(pixel_x - other_x) > half_width + other_half_width or abs(pixel_y - other_y) > 12
                for other_x, other_y, other_half_width in bounding_boxes
            ):
                bounding_boxes.append((pixel_x, pixel_y, half_width))
                self.add_text(pixel_x, pixel_y, label, 'class="name"')

    def render_svg(self, x_title: str, y_title: str, x_ticks: Sequence[Tick] | None = None) -> Markup:
        """Add the axis ticks and titles, and return the SVG element."""
        width = self.right - self.left
        height = self.bottom - self.top
        if x_ticks is None:
            x_ticks = _compute_ticks(self.x_range, max(width // 45, 3))
        for x, label in x_ticks:
            self.add_text(float(self.to_pixel_x(x)), self.bottom + 15, label, 'class="tick"')
        for y, label in _compute_ticks(self.y_range, max(height // 35, 3)):
            self.add_text(self.left - 5, float(self.to_pixel_y(y)) + 4, label, 'class="tick end"')
        self.add_text((self.left + self.right) / 2, self.bottom + 33, _truncate_label(x_title, width // 7))
        y_label = _truncate_label(y_title, height // 7)
        self.add_text(-(self.top + self.bottom) / 2, 12, y_label, 'transform="rotate(-90)"')
        bounds = f'x="{self.left}" y="{self.top}" width="{width}" height="{height}"'
        return Markup(
            f'<svg role="img" aria-label="{escape(y_title)} against {escape(x_title)}" '
            f'viewBox="0 0 {self._width} {self._height}">'
            f'<svg {bounds} viewBox="{self.left} {self.top} {width} {height}">{"".join(self._clipped_elements)}</svg>'
            f'<rect class="frame" {bounds}/>{"".join(self._overlay_elements)}</svg>'
        )
