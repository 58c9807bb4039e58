"""The project's targets for speed and memory, as one table, and how each is judged.

A bar is the least that counts; a goal is what tuning aims at. That no dtype is slower than torch at any
shape, and that there are no cliffs between the sizes here, is the business of the "sweep" suite.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from . import memory
from .cases import CORE_OPS, ELEMENT, OPS, SHARED, STRIDED, Case
from .measure import FLOOR, Bench, Measurement, Result
from .suites import MATRIX_OPS, USUAL, resolve_batch

MIB = 2**20


class Evidence:
    """Measures on demand, and once for all the targets that share a case."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.results: dict[Case, Result] = {}
        self.pairs: dict[tuple[Case, Case], list[Measurement]] = {}

    def result(self, case: Case) -> Result:
        if case not in self.results:
            self.results[case] = self.bench.measure(case)
        return self.results[case]

    def pair(self, case: Case, other: Case) -> list[Measurement]:
        if (case, other) not in self.pairs:
            self.pairs[case, other] = self.bench.compare(case, other)
        return self.pairs[case, other]


@dataclass(frozen=True)
class Reading:
    figure: float | None  # None when it cannot be measured in this run.
    detail: str


@dataclass(frozen=True)
class Metric:
    read: Callable[[Evidence, Case], Reading]
    unit: str
    at_least: bool


def unless_disturbed(figure: float, detail: str, *sources: Measurement) -> Reading:
    if any(source.time.disturbed for source in sources):
        return Reading(None, f"disturbed by other work: {detail}")
    return Reading(figure, detail)


def beside(result: Result, name: str, figure: Callable[[Measurement, Measurement], float]) -> Reading:
    """A figure of our measurement and another's, with both times and the fastest peer's."""
    if name not in result.measurements:
        return Reading(None, f"{name}: {result.absent.get(name, 'not run')}")
    pair = result.ours, result.measurements[name]
    return unless_disturbed(figure(*pair), describe_times(result, name), *pair)


def describe_times(result: Result, *names: str) -> str:
    times = [f"ours {result.ours.ns_per_matrix:,.2f}"]
    for name in dict.fromkeys([*names, *result.rivals[:1]]):
        other = result.measurements[name]
        note = f" (slice of {other.matrices:,})" if result.is_sliced(name) else ""
        times.append(f"{name} {other.ns_per_matrix:,.2f}{note}")
    return ", ".join(times) + " ns each"


def time_ratio(first: Measurement, second: Measurement) -> float:
    return first.ns_per_matrix / second.ns_per_matrix


def speedup(evidence: Evidence, case: Case) -> Reading:
    return beside(evidence.result(case), "torch", lambda ours, torch: time_ratio(torch, ours))


def lead(evidence: Evidence, case: Case) -> Reading:
    """The speed-up over the fastest peer other than torch."""
    result = evidence.result(case)
    others = [name for name in result.rivals if name != "torch"]
    if not others:
        return Reading(None, "no other peer ran this")
    return beside(result, others[0], lambda ours, other: time_ratio(other, ours))


def over_floor(evidence: Evidence, case: Case) -> Reading:
    return beside(evidence.result(case), FLOOR, time_ratio)


def nanoseconds(evidence: Evidence, case: Case) -> Reading:
    result = evidence.result(case)
    return Reading(result.ours.ns_per_matrix, describe_times(result))


def over_other(evidence: Evidence, case: Case, other: Case) -> Reading:
    first, second = evidence.pair(case, other)
    detail = f"{first.ns_per_matrix:,.2f} against {second.ns_per_matrix:,.2f} ns each"
    return unless_disturbed(time_ratio(first, second), detail, first, second)


def over_random(evidence: Evidence, case: Case) -> Reading:
    return over_other(evidence, case, replace(case, data="random"))


def over_eig(evidence: Evidence, case: Case) -> Reading:
    return over_other(evidence, case, replace(case, op="eig"))


def tenfold_time(evidence: Evidence, case: Case) -> Reading:
    short, long = evidence.pair(case, replace(case, batch=10 * case.batch))
    detail = f"{short.ns_per_matrix:,.2f}, then {long.ns_per_matrix:,.2f} ns each"
    return unless_disturbed(long.time.median / short.time.median, detail, short, long)


def tenfold_scratch(evidence: Evidence, case: Case) -> Reading:
    short, long = (each.scratch_bytes for each in evidence.pair(case, replace(case, batch=10 * case.batch)))
    if short is None or long is None:
        return Reading(None, "peak memory cannot be measured here")
    return Reading(max(0, long - short) / MIB, f"{short / MIB:.2f}, then {long / MIB:.2f} MiB")


def scratch(evidence: Evidence, case: Case) -> Reading:
    """Memory beyond the outputs and, if the first operand is strided, one copy of it."""
    (ours,) = evidence.bench.compare(case)
    if ours.scratch_bytes is None:
        return Reading(None, "peak memory cannot be measured here")
    copy = case.operand_bytes if case.data == STRIDED else 0
    detail = f"{ours.scratch_bytes / MIB:.2f} MiB beside {ours.bytes_written / MIB:.2f} MiB of outputs"
    return Reading(max(0, ours.scratch_bytes - copy) / MIB, detail)


SPEEDUP = Metric(speedup, "x", at_least=True)
LEAD = Metric(lead, "x", at_least=True)
OVER_FLOOR = Metric(over_floor, "x", at_least=False)
OVER_RANDOM = Metric(over_random, "x", at_least=False)
OVER_EIG = Metric(over_eig, "x", at_least=False)
NANOSECONDS = Metric(nanoseconds, " ns", at_least=False)
TENFOLD_TIME = Metric(tenfold_time, "x", at_least=False)
TENFOLD_SCRATCH = Metric(tenfold_scratch, " MiB", at_least=False)
SCRATCH = Metric(scratch, " MiB", at_least=False)


@dataclass(frozen=True)
class Row:
    """The same targets, one for each size n, for several ops."""

    ops: Sequence[str]
    targets: dict[int, float]
    direction: str = "forward"
    batch: int = USUAL
    data: str = "random"
    dtype: str = ""  # in place of the section's
    tallness: int = 1  # rows for each column


@dataclass(frozen=True)
class Section:
    title: str
    metric: Metric
    rows: Sequence[Row]
    dtypes: Sequence[str] = ("float32",)
    share: float = 1  # Of the rows' targets.
    kind: str = "bar"
    threads: int = 0


def columns(*targets: float) -> dict[int, float]:
    return dict(zip((3, 8, 16, 32), targets, strict=True))


def each_at(target: float, rows: Iterable[Row]) -> list[Row]:
    return [replace(row, targets=dict.fromkeys(row.targets, target)) for row in rows]


N_ELEMENT = ELEMENT[0]
NO_MEMORY = memory.RESOLUTION / MIB
HALF_BAR_DTYPES = ("float64", "complex64")
DIRECT = ("solve", "inv", "cholesky")
DIRECT_EX = ("solve_ex", "inv_ex", "cholesky_ex")
ITERATIVE = ("eigh", "svd", "pinv", "eig")
# Memory is judged on the forms that return their info: to a plain form it is 4 bytes a matrix of scratch.
CORE_EX = (*DIRECT_EX, "qr", "eigh_ex", "svd_ex", "pinv_ex", "eig_ex")

CPU_SPEEDUPS = [
    Row(DIRECT, columns(12, 6, 3, 2)),
    Row(["qr"], columns(15, 8, 3, 2)),
    Row(["eigh", "svd", "pinv"], columns(30, 12, 5, 3)),
    Row(["eig"], columns(10, 5, 2.5, 1.5)),
    Row(["solve", "eigh", "svd", "eig"], columns(8, 4, 2, 1.2), "backward"),
]
CPU_OTHER_SPEEDUPS = [
    Row(["matrix_logh", "nearest_rotation"], {3: 10}, "backward"),
    Row(["isclose", "assert_close"], {N_ELEMENT: 10}),
]
CUDA_SPEEDUPS = [
    Row(DIRECT, columns(10, 5, 4, 3)),
    Row(["eigh"], columns(150, 20, 8, 4)),
    Row(["svd", "pinv"], columns(1000, 120, 30, 6)),
    Row(["isclose"], {N_ELEMENT: 8}),
]
CUDA_TIMES = [
    Row(["qr"], columns(0.2, 1, 6, 40)),
    Row(["eig"], columns(2, 40, 300, 2500)),
]

IN_TORCH = [op for op in MATRIX_OPS if OPS[op].is_torchs and op != "matmul"]  # which has bars of its own
LARGE_OPS = ("solve", "inv", "cholesky", "qr", "eigh", "svd", "eig")
SHORT_CALLS = Section(
    "Short batches: speed-up over torch",
    SPEEDUP,
    [
        Row(IN_TORCH, {3: bar}, direction, batch)
        for direction in ("forward", "backward")
        for batch, bar in ((1, 1), (64, 1.3))
    ],
    threads=1,
)
LARGE_CASES = Section(
    "Large matrices and batches: speed-up over torch",
    SPEEDUP,
    [
        Row(LARGE_OPS, {40: 3, 64: 2.5}, batch=64),
        Row(LARGE_OPS, {128: 1.3}, batch=16),
        Row(LARGE_OPS, {64: 1.7}, batch=64, dtype="float64"),
        Row(["inv"], {3: 12}, batch=4_000_000),
        Row(["solve"], {32: 8}, batch=100_000, data=SHARED),
        Row(["apply_spectral"], {16: 1}, "backward", 32, dtype="float64"),
    ],
    threads=1,
)
HANDED_OVER = Section(
    "Shapes that go to ATen: speed-up over torch",
    SPEEDUP,
    [Row(LARGE_OPS, {40: 0.8, 128: 0.8}, batch=1), Row(LARGE_OPS, {160: 0.8}, batch=4)],
    threads=1,
)
_OTHER_ROWS = [
    Row(["matrix_exp"], columns(20, 12, 5, 3)),
    Row(["lu_factor"], columns(12, 6, 4, 3)),
    Row(["cond", "matrix_rank"], columns(50, 20, 12, 10)),
    Row(["cholesky_inverse"], columns(25, 12, 6, 4)),
    Row(["generalized_eigh"], columns(50, 15, 10, 6)),
    Row(["lstsq"], columns(30, 12, 8, 4), tallness=2),
]
OTHER_OPS = Section(
    "Other ops: speed-up over torch",
    SPEEDUP,
    [
        *_OTHER_ROWS,
        *(
            replace(row, direction="backward", targets={n: bar / 2 for n, bar in row.targets.items()})
            for row in _OTHER_ROWS
        ),
    ],
)
SCHUR_OPS = [
    "matrix_log",
    "matrix_sqrt",
    "solve_sylvester",
    "solve_continuous_lyapunov",
    "solve_discrete_lyapunov",
]

TABLE = {
    "cpu": [
        Section("Speed-up over torch", SPEEDUP, CPU_SPEEDUPS + CPU_OTHER_SPEEDUPS),
        Section("Speed-up over torch, half bars", SPEEDUP, CPU_SPEEDUPS, HALF_BAR_DTYPES, share=0.5),
        Section(
            "Speed-up over the faster of JAX and NumPy",
            LEAD,
            [*each_at(1, CPU_SPEEDUPS), Row(["det"], columns(1, 1, 1, 1))],
            ("float32", *HALF_BAR_DTYPES),
        ),
        SHORT_CALLS,
        LARGE_CASES,
        HANDED_OVER,
        OTHER_OPS,
        Section("Ops of the Schur form: time over our eig", OVER_EIG, [Row(SCHUR_OPS, columns(3, 3, 3, 3))]),
        Section("Ten times the batch: time (about tenfold)", TENFOLD_TIME, [Row(CORE_EX, {3: 12, 16: 12})]),
        Section(
            "Ten times the batch: growth of scratch memory",
            TENFOLD_SCRATCH,
            [Row(CORE_EX, {3: NO_MEMORY, 16: NO_MEMORY})],
        ),
        Section(
            "Memory beyond the outputs and one copy of a strided input",
            SCRATCH,
            [
                *(Row(CORE_EX, {8: NO_MEMORY}, batch=2**14, data=data) for data in ("random", STRIDED)),
                Row(["isclose"], {N_ELEMENT: NO_MEMORY}),
                Row(["assert_close"], {N_ELEMENT: NO_MEMORY}),
            ],
        ),
        Section(
            "Awkward values: time over that on random matrices",
            OVER_RANDOM,
            [
                Row(CORE_OPS, {3: 3, 16: 3}, data="half denormal"),
                Row(["qr", *ITERATIVE], {3: 3, 16: 3}, data="all denormal"),
                Row(ITERATIVE, {3: 3, 16: 3}, data="graded 1 in 16"),
                Row(["eig"], columns(3, 3, 3, 3), data="cyclic 1 in 16"),
                Row(["eig"], columns(3, 3, 3, 3), data="defective 1 in 16"),
            ],
        ),
        Section(
            "Goal: time over the copy floor",
            OVER_FLOOR,
            [Row([*DIRECT, "det", "qr"], {2: 2, 3: 2, 4: 2})],
            kind="goal",
        ),
        Section(
            "Goal: speed-up over torch",
            SPEEDUP,
            [Row(["eigh", "svd"], {3: 100}), Row(["eig"], {3: 30})],
            kind="goal",
        ),
    ],
    "cuda": [
        Section("Speed-up over torch", SPEEDUP, CUDA_SPEEDUPS),
        Section("Time per matrix", NANOSECONDS, CUDA_TIMES),
        Section("Time over the copy floor", OVER_FLOOR, [Row(DIRECT_EX, dict.fromkeys(range(2, 9), 1.5))]),
        Section("Speed-up over the faster of JAX and CuPy", LEAD, each_at(1, CUDA_SPEEDUPS + CUDA_TIMES)),
        Section(
            "Memory beyond the outputs and one copy of a strided input",
            SCRATCH,
            [Row(CORE_EX, {3: NO_MEMORY, 32: NO_MEMORY}, data=data) for data in ("random", STRIDED)],
        ),
    ],
}


@dataclass(frozen=True)
class Verdict:
    bar: "Bar"
    reading: Reading

    @property
    def status(self) -> str:
        figure, target = self.reading.figure, self.bar.target
        if figure is None:
            return "not measured"
        met = figure >= target if self.bar.section.metric.at_least else figure <= target
        return "met" if met else "missed"


@dataclass(frozen=True)
class Bar:
    section: Section
    case: Case
    target: float

    def judge(self, evidence: Evidence) -> Verdict:
        return Verdict(self, self.section.metric.read(evidence, self.case))


def bars_of(section: Section, device: str) -> Iterator[Bar]:
    for dtype in section.dtypes:
        for row in section.rows:
            for op in row.ops:
                for n, target in row.targets.items():
                    shape, batch = (n * row.tallness, n), resolve_batch(row.batch, op, (n, n), device)
                    case = Case(
                        op, shape, row.dtype or dtype, batch, row.direction, row.data, section.threads
                    )
                    if case.direction == "forward" or OPS[op].entry.supports_autograd:
                        yield Bar(section, case, target * section.share)


def list_bars(device: str, peers: Sequence[str]) -> Iterator[Bar]:
    """Every target for the device, but for those against JAX, NumPy and CuPy when none of them runs."""
    for section in TABLE[device]:
        if section.metric is not LEAD or set(peers) - {"torch"}:
            yield from bars_of(section, device)
