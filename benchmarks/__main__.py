"""Times torch_linalg_ext beside torch.linalg, JAX, NumPy and CuPy, and writes JSON, Markdown and plots.

In the "bars" suite a filter chooses among the targets. In the others it replaces that axis of the grid.
The exit status is not zero if one of our ops raises; a missed target does not change it.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from tqdm import tqdm

from . import plots, report
from .bars import Evidence, Verdict, list_bars
from .cases import DTYPES, OPS, PASSES, PLAIN_OPS, Shape
from .measure import Bench
from .peers import PEERS, load_peers
from .suites import MOST_ENTRIES, SUITES, USUAL, Grid

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")

FAILED = "FAILED"
OPENBLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def size(text: str) -> Shape:
    rows, cross, columns = text.partition("x")
    return count(rows), count(columns if cross else rows)


def batch(text: str) -> int:
    return USUAL if text == "usual" else count(text)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:6} {suite.summary}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--suite", choices=list(SUITES), default="quick")
    add("--device", choices=list(PEERS), default="cpu")
    add("--ops", nargs="+", choices=["all", *OPS], default=[], metavar="OP", help=f"all, {', '.join(OPS)}")
    add("--sizes", nargs="+", type=size, default=[], metavar="SIZE", help="such as 3 or 100x3")
    add("--dtypes", nargs="+", choices=DTYPES, default=[])
    add(
        "--batches", nargs="+", type=batch, default=[], metavar="N", help="a number, or 'usual' for the bars'"
    )
    add("--passes", nargs="+", choices=PASSES, default=[], help="backward means forward plus backward")
    add("--peers", nargs="+", choices=sorted({name for names in PEERS.values() for name in names}))
    add("--threads", type=count, metavar="N", help="for torch and for us, where a bar does not set them")
    add("--budget", type=float, metavar="SECONDS", help="time for each library in each case")
    add("--most-entries", type=count, metavar="N", help="leave out cases whose input has more entries")
    add("--output", type=Path, default=Path("build/benchmarks"), metavar="DIR", help="default: %(default)s")
    arguments = parser.parse_args(argv)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of torch")
    if "all" in arguments.ops:
        arguments.ops = PLAIN_OPS
    return arguments


def run_all(
    jobs: Sequence[Job], run: Callable[[Job], Outcome], label: Callable[[Job], object], notes: list[str]
) -> list[Outcome]:
    """Runs jobs under a progress bar. An interrupt or an error keeps what has been measured."""
    if not jobs:
        sys.exit("\n".join([*notes, "No case matches these filters."]))
    outcomes = []
    try:
        with tqdm(jobs, unit="case", leave=False, disable=None) as progress:
            for job in progress:
                progress.set_postfix_str(str(label(job)))
                try:
                    outcomes.append(run(job))
                except RuntimeError as error:
                    notes.append(f"{FAILED} on {label(job)}: {error}")
    except KeyboardInterrupt:
        notes.append(f"Interrupted after {len(outcomes)} of {len(jobs)} cases.")
    return outcomes


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    suite, device = SUITES[arguments.suite], arguments.device
    torch.set_num_threads(arguments.threads or torch.get_num_threads())
    filters = Grid(arguments.ops, arguments.sizes, arguments.dtypes, arguments.batches, arguments.passes)
    peers, notes = load_peers(arguments.peers or suite.peers or list(PEERS[device]), device)
    names = [peer.name for peer in peers[1:]]
    if overrides := [name for name in OPENBLAS_OVERRIDES if name in os.environ and set(names) - {"torch"}]:
        notes.append(
            f"NumPy and JAX may be slowed by {' and '.join(overrides)}: unset for a fair comparison."
        )
    bench = Bench(peers, device, suite.budget if arguments.budget is None else arguments.budget)
    stem = arguments.output / f"{arguments.suite}-{device}"
    arguments.output.mkdir(parents=True, exist_ok=True)

    verdicts: list[Verdict] = []
    if arguments.suite == "bars":
        evidence = Evidence(bench)
        bars = [bar for bar in list_bars(device, names) if filters.admits(bar.case, device)]
        verdicts = run_all(bars, lambda bar: bar.judge(evidence), lambda bar: bar.case, notes)
        results = list(evidence.results.values())
    else:
        cases = suite.grid.overridden_by(filters).cases(device)
        limit = arguments.most_entries or MOST_ENTRIES[device]
        fitting = [case for case in cases if case.entries <= limit]
        if left_out := len(cases) - len(fitting):
            notes.append(f"Cases with more than {limit:,} entries are left out (--most-entries): {left_out}.")
        results = run_all(fitting, bench.measure, str, notes)

    notes += report.absences(results) + report.disturbances(results)
    machine = report.describe_machine(bench)
    record = {
        "suite": arguments.suite,
        "device": device,
        "budget_seconds": bench.budget,
        "machine": machine,
        "notes": notes,
        "results": [report.result_as_json(result) for result in results],
        "bars": [report.verdict_as_json(verdict) for verdict in verdicts],
    }
    text = report.markdown(arguments.suite, machine, notes, results, verdicts)
    json_path, markdown_path = stem.with_suffix(".json"), stem.with_suffix(".md")
    json_path.write_text(json.dumps(record, indent=1, allow_nan=False) + "\n")
    markdown_path.write_text(text)
    paths = [json_path, markdown_path, *plots.save_plots(stem, results, verdicts)]
    print(text)
    for path in paths:
        print(f"Wrote {path}")
    if failures := [note for note in notes if note.startswith(FAILED)]:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
