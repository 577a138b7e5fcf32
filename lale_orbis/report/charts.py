"""`Chart`: lines, bars and text on two axes, independent of the backend that draws them.

Pages render a chart as SVG from `templates/chart.html`, because importing matplotlib and drawing with it
take longer than a small search. The public `plot_*` functions draw the same chart on matplotlib's axes.
"""

import inspect
import math
import re
from annotationlib import Format
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from textwrap import wrap
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from ..fairness.goal import Goal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, GREY, RED, GREEN, BLACK, YELLOW = "#1d5fa8", "#8b929c", "#b3372f", "#e4f2e6", "#20252b", "#f0c36d"
SERIES_COLORS = [BLUE, "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f"]
MARKERS = "osD^v*"
# Without these properties, matplotlib parses text between dollar signs as mathematics.
_LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_MAX_TICKS, _LABEL_WIDTH, _LABEL_LINE_COUNT = 8, 42, 3
_AX_DOCSTRING = """
ax : Axes, optional
    The axes to draw on. By default, those of a new pyplot figure.

Returns
-------
Axes"""


@dataclass
class Axis:
    """Numbers within `limits`, which default to the range of the data, or `labels` at 0, 1, ..."""

    title: str = ""
    limits: Any = None
    percent: bool = False
    labels: list[str] | None = None

    @classmethod
    def from_labels(cls, labels: Iterable[object]) -> Self:
        texts = list(map(wrap_label, labels))
        return cls(limits=(-0.6, max(len(texts), 1) - 0.4), labels=texts)

    def format_tick(self, value: float, _position: float = 0) -> str:
        return f"{value * 100:g}%" if self.percent else f"{value:,.10g}"

    def compute_ticks(self, max_labels: int | None = _MAX_TICKS) -> dict[float, str]:
        """Map round values, or the positions of at most `max_labels` labels, to their text."""
        if self.labels is not None:
            stride = math.ceil(len(self.labels) / max_labels) if max_labels and self.labels else 1
            return dict(list(enumerate(self.labels))[::stride])
        low, high = self.limits
        min_step = (high - low) / _MAX_TICKS
        steps = np.array([1, 2, 5, 10]) * 10.0 ** math.floor(math.log10(min_step))
        step = steps[steps >= min_step][0]
        values = np.arange(math.ceil(low / step), math.floor(high / step + 1e-9) + 1) * step
        return {value: self.format_tick(value) for value in values}

    def convert_to_fractions(self, values: Any) -> np.ndarray:
        return (np.asarray(values, float) - self.limits[0]) / (self.limits[1] - self.limits[0])


class Line(NamedTuple):
    """Points that a `line` ("-", "--", ":" or none) joins, except across NaN. Sizes are in points."""

    x: np.ndarray
    y: np.ndarray
    color: str
    label: str | None = None
    line: str = "-"
    marker: str = ""
    size: float = 6
    width: float = 1.5


@dataclass
class Chart:
    """A chart that is `height` points high or, if `y` has labels, `row_height` for each from the top down."""

    x: Axis
    y: Axis
    height: float = 190
    row_height: float = 22
    lines: list[Line] = field(default_factory=list)
    bars: list[tuple] = field(default_factory=list)  # y positions, lengths, height, color, label
    texts: list[tuple] = field(default_factory=list)  # x, y, text, offset in points
    references: list[tuple] = field(default_factory=list)  # value, axis name, color, label
    feasible_range: tuple[str, float, float] | None = None  # axis name, both ends

    def add_line(self, x: Any, y: Any, *style: Any, **named_style: Any) -> None:
        self.lines.append(Line(np.asarray(x, float), np.asarray(y, float), *style, **named_style))

    def add_intervals(
        self, positions: Any, low: Any, high: Any, color: str, width: float = 2, is_vertical: bool = False
    ) -> None:
        ends = np.column_stack([low, high, np.full(len(low), np.nan)]).ravel()
        x, y = (np.repeat(positions, 3), ends) if is_vertical else (ends, np.repeat(positions, 3))
        self.add_line(x, y, color, width=width)

    def add_bars(
        self, positions: Any, values: Any, height: float, color: str, label: Any = None, texts: Any = None
    ) -> None:
        """Add horizontal bars from 0, with `texts` at their ends."""
        self.bars.append((np.asarray(positions), np.asarray(values, float), height, color, label))
        for value, position, text in zip(values, positions, () if texts is None else texts, strict=False):
            self.texts.append((value, position, text, (4 + estimate_text_width(text) / 2, 0)))

    def add_reference(self, value: float, axis_name: str, color: str, label: str | None = None) -> None:
        self.references.append((value, axis_name, color, label))

    def add_requirement(self, goal: Goal, values: Iterable[float], axis_name: str = "x") -> None:
        """Span an axis from perfect fairness to beyond the worst of `values`, and shade the feasible side."""
        constraint, axis = goal.constraint, getattr(self, axis_name)
        worst_fairness = np.nanmin([goal.min_fairness, *map(constraint.to_fairness, values)])
        # Pad the unfair end by 30% of the feasible range, so that the requirement is never on the edge.
        unfair_end = constraint.to_measure(max(worst_fairness - 0.3 * (1 - goal.min_fairness) - 0.01, -0.02))
        axis.limits = sorted([constraint.to_measure(1.01), unfair_end])
        axis.title = constraint.axis_label if axis_name == "x" else f"Worst {constraint.measure_name}"
        self.feasible_range = axis_name, constraint.limit, constraint.to_measure(1.01)
        self.add_reference(constraint.limit, axis_name, RED, f"Required: {constraint.limit:g}")

    def resolve_limits(self) -> None:
        """Give each axis without limits those of its data, with a margin."""
        for name, axis in ("x", self.x), ("y", self.y):
            parts = [getattr(line, name) for line in self.lines]
            parts += [np.append(bar[1], 0) for bar in self.bars if name == "x"]
            values = np.concatenate([*parts, [value for value, own, *_ in self.references if own == name]])
            if axis.limits is None:
                low, high = (
                    np.quantile(finite, [0, 1]) if len(finite := values[np.isfinite(values)]) else (0, 1)
                )
                margin = 0.12 * (high - low) or 0.01
                axis.limits = low - (margin if low or not self.bars else 0), high + margin

    def draw(self, ax: Axes | None) -> Axes:
        """Draw on `ax`, or on the axes of a new pyplot figure."""
        if ax is None:
            import matplotlib.pyplot as plt

            ax = plt.subplots(layout="constrained")[1]
        self.resolve_limits()
        for positions, values, height, color, label in self.bars:
            ax.barh(positions, values, height, color=color, label=label)
        for x, y, color, label, line, marker, size, width in self.lines:
            ax.plot(x, y, line + marker, color=color, label=label, markersize=size, linewidth=width)
        for x, y, text, offset in self.texts:
            ax.annotate(text, (x, y), offset, textcoords="offset points", ha="center", va="center", size=8)
        for value, name, color, label in self.references:
            (ax.axvline if name == "x" else ax.axhline)(value, color=color, label=label, ls="--", lw=1)
        if self.feasible_range is not None:
            name, *ends = self.feasible_range
            (ax.axvspan if name == "x" else ax.axhspan)(*ends, color=GREEN, zorder=0, linewidth=0)
        for axis, drawn_axis, max_labels in (self.x, ax.xaxis, _MAX_TICKS), (self.y, ax.yaxis, None):
            if axis.labels is None:
                drawn_axis.set_major_formatter(axis.format_tick)
                drawn_axis.grid(color="#e6e8eb")
            else:
                ticks = axis.compute_ticks(max_labels)
                drawn_axis.set_ticks(list(ticks), ticks.values(), **_LITERAL_TEXT)
            drawn_axis.set_label_text(axis.title, **_LITERAL_TEXT)
        y_limits = self.y.limits if self.y.labels is None else self.y.limits[::-1]
        ax.set(xlim=self.x.limits, ylim=y_limits, axisbelow=True)
        ax.spines[["top", "right"]].set_visible(False)
        if ax.get_legend_handles_labels()[0]:
            legend = ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)
            for text in legend.get_texts():
                text.set(**_LITERAL_TEXT)
        return ax


def create_plot(build_chart: Callable[..., Chart]) -> Callable[..., Axes]:
    """Create `plot_x(data, ax=None, **options)` from `build_x_chart`, whose docstring ends in Parameters."""

    def plot(data: Any = None, ax: Axes | None = None, **options: Any) -> Axes:
        return build_chart(options.pop(first.name, data), **options).draw(ax)

    first, *others = inspect.signature(build_chart, annotation_format=Format.STRING).parameters.values()
    ax = inspect.Parameter("ax", first.kind, default=None)
    plot.__signature__ = inspect.Signature([first, ax, *others])  # type: ignore[attr-defined]
    plot.__name__ = plot.__qualname__ = build_chart.__name__.replace("build", "plot").removesuffix("_chart")
    plot.__module__, plot.__doc__ = build_chart.__module__, f"{inspect.getdoc(build_chart)}{_AX_DOCSTRING}"
    return plot


def estimate_text_width(line: str) -> float:
    """Estimate the width of a line of text in points. CJK and uppercase characters are wider."""
    return 5 * sum(1.8 if character > "\u2e7f" else 1.25 if character.isupper() else 1 for character in line)


def wrap_label(label: object) -> str:
    """Wrap a group name to about three lines that show every attribute, without characters invalid in SVG."""
    # Split "sex=female, age=young" into one part for each attribute. A value may contain a comma.
    parts = re.split(r"(?<=,) (?=[^,=]+=)", re.sub(r"[\x00-\x1f\ufffe\uffff]", " ", str(label)))
    longest_part = max(parts, key=len)
    lines: list[str] = []
    for part in parts:
        if lines and len(lines[-1]) + len(part) < _LABEL_WIDTH:
            lines[-1] += f" {part}"
            continue
        max_lines = max(_LABEL_LINE_COUNT + 1 - len(parts), 1) if part is longest_part else 1
        wrapped = wrap(part, _LABEL_WIDTH)
        if len(wrapped) > max_lines:  # elide the middle, because long names often share a prefix
            prefix = part[: _LABEL_WIDTH // 2] if max_lines == 1 else ""
            wrapped[max_lines - 1 :] = [f"{prefix}…{part[len(prefix) + 1 - _LABEL_WIDTH :]}"]
        lines += wrapped
    return "\n".join(lines)
