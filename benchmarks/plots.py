"""Results as pictures."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .bars import Verdict
from .cases import OPS
from .measure import FLOOR, Result
from .peers import OURS
from .report import PASS_NAMES, group_by, library_names

COLOURS = {OURS: "#0072b2", "torch": "#d55e00", "jax": "#009e73", "numpy": "#cc79a7", "cupy": "#cc79a7"}
PANELS_PER_ROW = 4
MOST_TICKS = 12


def line_style(name: str) -> dict[str, object]:
    if name == FLOOR:
        return {"color": "grey", "linestyle": ":", "marker": "_", "label": name}
    label = "torch_linalg_ext" if name == OURS else name
    return {"color": COLOURS[name], "marker": "o", "markersize": 3.5, "label": label}


def draw_panel(axes: Axes, results: Sequence[Result], by_batch: bool) -> None:
    """One op. Skinny shapes stand apart from the line through the square ones."""
    for name in library_names(results):
        points = [(x, r) for x, r in enumerate(results) if name in r.measurements]
        for line in group_by(
            points, lambda p: p[1].case.shape[0] == p[1].case.shape[1] or p[1].case.size
        ).values():
            times = [r.measurements[name].ns_per_matrix for _, r in line]
            axes.add_line(Line2D([x for x, _ in line], times)).set(**line_style(name))
    labels = [f"{r.case.batch:,}" if by_batch else r.case.size for r in results]
    step = math.ceil(len(labels) / MOST_TICKS)
    ticks = [x for x, r in enumerate(results) if x % step == 0 or r.case.shape[0] != r.case.shape[1]]
    axes.set_xticks(
        ticks,
        [labels[x] for x in ticks],
        fontsize=7 if step > 1 else 10,
        rotation=90 if len(labels) > 5 else 0,
    )
    axes.set(title=results[0].case.op, yscale="log")
    axes.autoscale_view()
    axes.grid(alpha=0.25)


def draw_times(results: Sequence[Result], title: str, by_batch: bool) -> Figure:
    panels = group_by(results, lambda result: result.case.op)
    columns = min(len(panels), PANELS_PER_ROW)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(7, 3 * columns), 2.6 * rows + 1.2), layout="constrained")
    for index, panel in enumerate(panels.values()):
        axes = figure.add_subplot(rows, columns, index + 1)
        draw_panel(axes, panel, by_batch)
        if index % columns == 0:
            axes.set_ylabel("ns per element" if OPS[panel[0].case.op].elementwise else "ns per matrix")
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(handles=list(lines.values()), loc="outside lower center", ncols=len(lines), frameon=False)
    figure.suptitle(f"{title} (lower is better)")
    return figure


def time_figures(results: Sequence[Result]) -> Iterator[tuple[str, Figure]]:
    """A figure for each dtype and pass; with several batches, for each value of the shorter axis too."""
    for (dtype, direction), group in group_by(results, lambda r: (r.case.dtype, r.case.direction)).items():
        name, title = f"{dtype}-{direction}", f"{dtype}, {PASS_NAMES[direction]}"
        sizes, batches = group_by(group, lambda r: r.case.size), group_by(group, lambda r: r.case.batch)
        if len({(r.case.op, r.case.size) for r in group}) == len(group):
            yield name, draw_times(group, title, by_batch=False)
        elif len(batches) > len(sizes):
            for size, part in sizes.items():
                yield f"{name}-{size}", draw_times(part, f"{title}, {size}, by batch", by_batch=True)
        else:
            for batch, part in batches.items():
                yield f"{name}-{batch}", draw_times(part, f"{title}, batch {batch:,}", by_batch=False)


def draw_margins(verdicts: Sequence[Verdict]) -> Figure:
    """A dot for each target, at the factor by which it is met or missed."""
    sections = group_by(verdicts, lambda verdict: verdict.bar.section.title)
    figure = Figure(figsize=(11, 1.5 + 0.45 * len(sections)), layout="constrained")
    axes = figure.add_subplot()
    for row, group in enumerate(sections.values()):
        for index, verdict in enumerate(group):
            if verdict.reading.figure is None:
                continue
            ratio = min(max(verdict.reading.figure / verdict.bar.target, 1 / 30), 30)
            margin = ratio if verdict.bar.section.metric.at_least else 1 / ratio
            colour = COLOURS[OURS if verdict.status == "met" else "torch"]
            axes.plot(margin, row + 0.6 * ((index + 0.5) / len(group) - 0.5), ".", color=colour)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(sections)), list(sections))
    axes.set(xscale="log", xlabel="margin over the target, clipped at 30 (below 1 is missed)")
    axes.invert_yaxis()
    return figure


def save_plots(stem: Path, results: Sequence[Result], verdicts: Sequence[Verdict]) -> Iterator[Path]:
    figures = [("margins", draw_margins(verdicts))] if verdicts else time_figures(results)
    for name, figure in figures:
        path = stem.with_name(f"{stem.name}-{name}.png")
        figure.savefig(path, dpi=120)
        yield path
