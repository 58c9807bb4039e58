"""Results as JSON and as Markdown, with the machine that they come from."""

import os
import platform
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

import torch_linalg_ext

from .bars import MIB, Verdict
from .measure import FLOOR, Bench, Result
from .peers import OURS

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

# A step to the next size is a cliff when it costs this many times more than cubic growth explains.
CLIFF = 1.5
PASS_NAMES = {"forward": "forward", "backward": "forward plus backward"}


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return str(names[0]) if names else platform.machine()


def describe_machine(bench: Bench) -> dict[str, Any]:
    machine = {
        "processor": processor_name(),
        "cores": os.cpu_count(),
        "torch threads": torch.get_num_threads(),
        "instruction set": torch_linalg_ext.cpu_instruction_set(),
    }
    if bench.device == "cuda":
        machine["GPU"] = torch.cuda.get_device_name()
    versions = {peer.name: peer.version for peer in bench.peers}
    return machine | {"python": platform.python_version(), "torch": str(torch.__version__)} | versions


def result_as_json(result: Result) -> dict[str, Any]:
    measurements = {
        name: {"ns_per_matrix": each.ns_per_matrix, "sliced": result.is_sliced(name), **asdict(each)}
        for name, each in result.measurements.items()
    }
    return {**asdict(result.case), "measurements": measurements, "absent": result.absent}


def verdict_as_json(verdict: Verdict) -> dict[str, Any]:
    bar = verdict.bar
    return {
        "section": bar.section.title,
        "kind": bar.section.kind,
        **asdict(bar.case),
        **asdict(verdict.reading),
        "at_least" if bar.section.metric.at_least else "at_most": bar.target,
        "status": verdict.status,
    }


def number(value: float) -> str:
    """At least three significant digits, and no exponent."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3}f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: Sequence[int] = (0,)) -> str:
    """A Markdown table, padded so that it reads well in a terminal too."""
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(
        1, ["-" * (width - 1) + ("-" if i in text_columns else ":") for i, width in enumerate(widths)]
    )

    def pad(i: int, cell: str) -> str:
        return cell.ljust(widths[i]) if i in text_columns else cell.rjust(widths[i])

    return "\n".join("| " + " | ".join(pad(*cell) for cell in enumerate(line)) + " |" for line in lines)


def library_names(results: Iterable[Result]) -> list[str]:
    """Ours, the peers that ran anything, then the copy floor."""
    names = dict.fromkeys(name for result in results for name in result.measurements if name != FLOOR)
    return [*names, FLOOR]


def timing_row(result: Result, names: Sequence[str]) -> list[str]:
    def time(name: str) -> str:
        if name not in result.measurements:
            return "-"
        return number(result.measurements[name].ns_per_matrix) + ("*" if result.is_sliced(name) else "")

    def peak(name: str) -> str:
        size = result.measurements[name].peak_bytes if name in result.measurements else None
        return "-" if size is None else f"{size / MIB:.1f}"

    fastest = result.rivals[0] if result.rivals else None
    return [
        result.case.op,
        result.case.size,
        f"{result.case.batch:,}",
        *map(time, names),
        f"{number(result.speedup('torch'))}x" if "torch" in result.measurements else "-",
        f"{number(result.speedup(fastest))}x {fastest}" if fastest else "-",
        peak(OURS),
        peak("torch"),
    ]


def timing_tables(results: Sequence[Result]) -> Iterator[str]:
    yield "Times are ns per matrix (or element). Peaks are MiB held during one call, outputs included."
    for (dtype, direction), group in group_by(results, lambda r: (r.case.dtype, r.case.direction)).items():
        names = library_names(group)
        header = [
            "op",
            "size",
            "batch",
            *names,
            "over torch",
            "over fastest peer",
            "our peak",
            "torch's peak",
        ]
        yield f"## {dtype}, {PASS_NAMES[direction]}"
        yield table(header, (timing_row(result, names) for result in group))
    if any(result.is_sliced(name) for result in results for name in result.measurements):
        yield "\\* Timed on a slice, because the library refuses the whole batch or loops over it."


def speedup_tables(results: Sequence[Result]) -> Iterator[str]:
    """The speed-up over the fastest peer, with a row for each size and a column for each op."""
    groups = group_by(results, lambda r: (r.case.dtype, r.case.direction, r.case.batch))
    for (dtype, direction, batch), group in groups.items():
        ops = list(group_by(group, lambda r: r.case.op))
        rows = []
        for size, row in group_by(group, lambda r: r.case.size).items():
            cells = {r.case.op: number(r.speedup(r.rivals[0])) for r in row if r.rivals}
            rows.append([size, *(cells.get(op, "-") for op in ops)])
        yield f"## Speed-up over the fastest peer: {dtype}, {PASS_NAMES[direction]}, batch {batch:,}"
        yield table(["size", *ops], rows)


def listing(title: str, lines: Iterable[str]) -> Iterator[str]:
    yield f"## {title}"
    yield "\n".join(f"- {line}" for line in lines) or "None."


def losses(results: Sequence[Result]) -> Iterator[str]:
    for result in results:
        for name in result.rivals:
            if result.speedup(name) < 1:
                yield f"{result.case}: {number(1 / result.speedup(name))}x the time of {name}"


def cliffs(results: Sequence[Result]) -> Iterator[str]:
    times = {result.case: result.ours.ns_per_matrix for result in results}
    for case, time in times.items():
        rows, n = case.shape
        before = times.get(replace(case, shape=(n - 1, n - 1)))
        if rows == n and before and time / before > CLIFF * (n / (n - 1)) ** 3:
            yield f"{case}: {number(time / before)}x the time at {n - 1}x{n - 1}"


def absences(results: Iterable[Result]) -> list[str]:
    reasons = Counter((name, why) for result in results for name, why in result.absent.items())
    return [f"{name} has no figure in {count} of the cases: {why}" for (name, why), count in reasons.items()]


def disturbances(results: Iterable[Result]) -> list[str]:
    cases = "; ".join(str(result.case) for result in results if result.disturbed)
    return (
        [f"DISTURBED: torch's threads were short of cores, so repeat these cases: {cases}."] if cases else []
    )


def verdict_row(verdict: Verdict) -> list[str]:
    bar, figure, metric = verdict.bar, verdict.reading.figure, verdict.bar.section.metric
    return [
        str(bar.case),
        "-" if figure is None else number(figure) + metric.unit,
        f"{'>=' if metric.at_least else '<='} {bar.target:g}{metric.unit}",
        "MISSED" if verdict.status == "missed" else verdict.status,
        verdict.reading.detail,
    ]


def verdict_tables(verdicts: Sequence[Verdict]) -> Iterator[str]:
    statuses = ("met", "missed", "not measured")
    totals = []
    for title, group in group_by(verdicts, lambda verdict: verdict.bar.section.title).items():
        yield f"## {title}"
        yield table(["case", "measured", "target", "verdict", "from"], map(verdict_row, group), (0, 3, 4))
        counts = Counter(verdict.status for verdict in group)
        totals.append([title, *(str(counts[status]) for status in statuses)])
    yield "## Summary"
    yield table(["targets", *statuses], totals)


def markdown(
    suite: str,
    machine: dict[str, Any],
    notes: Sequence[str],
    results: Sequence[Result],
    verdicts: Sequence[Verdict],
) -> str:
    blocks = [f"# Benchmark: {suite}", "; ".join(f"{key}: {value}" for key, value in machine.items()), *notes]
    if suite == "bars":
        blocks += verdict_tables(verdicts)
    else:
        blocks += speedup_tables(results) if suite == "sweep" else timing_tables(results)
        blocks += listing("Cases in which a peer is faster", losses(results))
    if suite == "sweep":
        blocks += listing(f"Cliffs: steps of more than {CLIFF} times cubic growth", cliffs(results))
    return "\n\n".join(blocks) + "\n"
