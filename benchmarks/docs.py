"""Measures the tables of docs/performance.md and of the README, and rewrites them in place."""

import argparse
import importlib.util
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from . import backend, bars, fused, loops, overheads, plots, programs, solvers, ways
from .cases import CORE_OPS, Case, usual_batch
from .measure import FLOOR, Bench, Result, torch_threads
from .peers import OURS, load_peers
from .report import describe_machine, group_by, number, table

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs" / "performance.md"]
MARK = re.compile(r"<!-- table: ([\w ]+) -->")
SIZES = (3, 8, 16, 32)
BUDGET = 0.09  # seconds for each library in each case


def write_table(page: Path, name: str, text: str) -> None:
    between = re.compile(rf"(<!-- table: {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(between.sub(lambda match: f"{match[1]}{text}\n{match[2]}", page.read_text()))


def bench_with(*peers: str) -> Bench:
    return Bench(load_peers(peers, "cpu")[0], "cpu", BUDGET, with_memory=False)


def times(result: Result, names: Iterable[str]) -> list[str]:
    return [number(result.measurements[x].ns_per_matrix) if x in result.measurements else "-" for x in names]


def speedup(result: Result) -> str:
    return f"{number(result.speedup('torch'))}x"


def on_long_batches(bench: Bench, ops: Sequence[str], direction: str) -> list[tuple[Result, Result]]:
    """Each case on one thread, and on all."""
    cases = [Case(op, (n, n), "float32", usual_batch((n, n), "cpu"), direction) for op in ops for n in SIZES]
    alone = bench_with("torch")
    return [(alone.measure(replace(case, threads=1)), bench.measure(case)) for case in cases]


def by_threads(pairs: Sequence[tuple[Result, Result]], others: Sequence[str]) -> str:
    shared = [OURS, "torch"]
    header = ["Op", "Size", "Batch", "Ours, 1 thread", "torch", "Speed-up", "Ours, all", "torch", "Speed-up"]
    rows = (
        [
            *(one.case.op, one.case.size, f"{one.case.batch:,}"),
            *(*times(one, shared), speedup(one)),
            *(*times(every, shared), speedup(every), *times(every, others)),
        ]
        for one, every in pairs
    )
    return table([*header, *others], rows)


def forward() -> list[str]:
    bench = bench_with("torch", "jax", "numpy")
    pairs = on_long_batches(bench, CORE_OPS, "forward")
    _, figure = next(plots.time_figures([every for _, every in pairs]))
    figure.savefig(ROOT / "docs" / "speed.png")
    headline = (
        [
            f"{size} ({row[0].case.batch:,})",
            *(
                f"{one.speedup('torch'):.2g}x"
                if one.speedup("torch") < 10
                else f"{one.speedup('torch'):.0f}x"
                for one in row
            ),
        ]
        for size, row in group_by((one for one, _ in pairs), lambda one: one.case.size).items()
        if size != "16x16"
    )
    return [
        "; ".join(f"{key}: {value}" for key, value in describe_machine(bench).items()) + ".",
        by_threads(pairs, [*(peer.name for peer in bench.peers[2:]), FLOOR]),
        table(["Size (batch)", *(f"`{op}`" for op in CORE_OPS)], headline),
    ]


def backward() -> list[str]:
    return [by_threads(on_long_batches(bench_with("torch"), ("solve", "eigh", "svd", "eig"), "backward"), [])]


def of_bars(section: bars.Section) -> Callable[[], list[str]]:
    """A row for each op and a column for each kind of case."""

    def column(case: Case) -> str:
        words = [f"{case.batch:,} of {case.shape[1]}x{case.shape[1]}", case.dtype, case.data]
        shown = [word for word in words if word not in ("float32", "random")]
        return ", ".join(shown + ["with gradient"] * (case.direction == "backward"))

    def cell(verdict: bars.Verdict) -> str:
        figure = verdict.reading.figure
        return "disturbed" if figure is None else f"{number(figure)}x"

    def make() -> list[str]:
        evidence = bars.Evidence(bench_with("torch"))
        cells = {
            (bar.case.op, column(bar.case)): cell(bar.judge(evidence)) for bar in bars.bars_of(section, "cpu")
        }
        ops, kinds = (list(dict.fromkeys(axis)) for axis in zip(*cells, strict=True))
        rows = [[f"`{op}`", *(cells.get((op, kind), "") for kind in kinds)] for op in ops]
        return [table(["Op", *kinds], rows)]

    return make


def on_one_thread(make: Callable[[], str | Iterable[str]]) -> Callable[[], list[str]]:
    """Of a table, or its lines. Its bars and verdicts, which are the last two columns, are left out."""

    def without_bars(text: str) -> str:
        has_bars = text.partition("\n")[0].endswith("| Bar | |")
        return "\n".join(line.rsplit("|", 3)[0] + "|" for line in text.splitlines()) if has_bars else text

    def measure() -> list[str]:
        with torch_threads(1):
            text = made if isinstance(made := make(), str) else "\n".join(made)
        return ["\n\n".join(map(without_bars, text.strip().split("\n\n")))]

    return measure


# Each maker, and the marks of the tables that it returns.
MAKERS: dict[Callable[[], list[str]], tuple[str, ...]] = {
    on_one_thread(ways.measure): ("ways",),
    on_one_thread(lambda: programs.table(programs.measure())): ("programs",),
    on_one_thread(fused.tables): ("fused",),
    on_one_thread(backend.tables): ("backend",),
    on_one_thread(loops.table): ("loops",),
    on_one_thread(lambda: solvers.report(bool(importlib.util.find_spec("optimistix")), None)): ("solvers",),
    on_one_thread(overheads.routing): ("routing",),
    on_one_thread(overheads.calls): ("guards",),
    on_one_thread(overheads.compiling): ("compiling",),
    forward: ("machine", "forward", "headline"),
    backward: ("backward",),
    of_bars(bars.SHORT_CALLS): ("short",),
    of_bars(bars.LARGE_CASES): ("large",),
    of_bars(bars.HANDED_OVER): ("handed",),
    of_bars(bars.OTHER_OPS): ("others",),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.docs", description=__doc__)
    known = [name for names in MAKERS.values() for name in names]
    parser.add_argument(
        "--only", nargs="+", choices=known, default=known, metavar="TABLE", help=", ".join(known)
    )
    chosen = set(parser.parse_args().only)
    for make, names in MAKERS.items():
        if chosen.intersection(names):
            for name, text in zip(names, make(), strict=True):
                print(f"{text}\n", flush=True)
                for page in PAGES:
                    write_table(page, name, text)


if __name__ == "__main__":
    main()
