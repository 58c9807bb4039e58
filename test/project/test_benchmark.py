"""The benchmark measures what it says and writes what it promises. Nothing here asserts a speed."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from matplotlib.image import imread

from benchmarks import bars, cases, docs, measure, memory, peers, report, timing
from benchmarks.__main__ import main
from benchmarks.cases import Case


def run(directory, options):
    main([*options.split(), "--budget", "0.001", "--output", str(directory)])
    (path,) = directory.glob("*.json")
    pictures = list(directory.glob("*.png"))
    assert pictures
    assert all(imread(picture).std() > 0 for picture in pictures)
    return json.loads(path.read_text()), path.with_suffix(".md").read_text()


def test_grid_writes_json_table_and_plots(tmp_path):
    options = "--ops solve svd --sizes 3 8x3 --batches 20 --passes forward backward --peers torch numpy"
    record, text = run(tmp_path, options)
    assert len(record["results"]) == 6  # solve takes no 8x3.
    for result in record["results"]:
        expected = {"ours", "copy floor", "torch"} | (
            {"numpy"} if result["direction"] == "forward" else set()
        )
        assert set(result["measurements"]) == expected
        assert all(each["ns_per_matrix"] > 0 for each in result["measurements"].values())
    assert "## float32, forward plus backward" in text


def test_missing_peer_is_left_out_with_a_line(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    _, text = run(tmp_path, "--ops det --sizes 2 --batches 1 10 --peers jax")
    assert "jax is left out: it is not installed." in text


def test_bars_honour_filters(tmp_path):
    record, text = run(
        tmp_path, "--suite bars --ops inv --sizes 3 --dtypes float32 --batches 1 usual --peers torch"
    )
    assert {(bar["op"], *bar["shape"]) for bar in record["bars"]} == {("inv", 3, 3), ("inv_ex", 3, 3)}
    assert {bar["status"] for bar in record["bars"]} <= {"met", "missed", "not measured"}
    assert ">= 12x" in text


def test_error_of_ours_fails_the_run_but_keeps_the_other_results(tmp_path, monkeypatch):
    def fails(A):
        raise torch.linalg.LinAlgError("no convergence")

    monkeypatch.setitem(cases.OPS, "eig", replace(cases.OPS["eig"], ours=fails))
    with pytest.raises(SystemExit, match="no convergence"):
        run(tmp_path, "--ops eig det --sizes 2 --batches 4 --peers torch")
    assert [each["op"] for each in json.loads((tmp_path / "quick-cpu.json").read_text())["results"]] == [
        "det"
    ]


def test_sweep(tmp_path):
    _, text = run(tmp_path, "--suite sweep --ops inv --sizes 4 5 --dtypes complex64 --batches 64")
    assert "Cliffs" in text


@pytest.mark.parametrize(
    "options", ["--sizes 0", "--sizes 3x", "--batches -1", "--ops no_such_op", "--ops inv --sizes 5x3"]
)
def test_bad_options_are_refused(options, tmp_path):
    with pytest.raises(SystemExit) as refusal:
        main([*options.split(), "--peers", "torch", "--output", str(tmp_path)])
    assert refusal.value.code


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("op", [name for name, op in cases.OPS.items() if op.in_torch])
def test_ours_and_torch_are_asked_for_the_same_thing(op, dtype):
    libraries = peers.Ours("cpu"), peers.Torch("cpu")
    for direction in cases.PASSES:
        case = Case(op, (3, 3), dtype, 5, direction)
        if not cases.is_defined(case):
            continue
        operands = cases.make_operands(case, "cpu")
        ours, theirs = (peers.as_list(library.prepare(case, operands).run()) for library in libraries)
        if direction == "backward":
            # Ours may have further outputs, between the first and the gradients.
            shapes = [[x.shape for x in (each[0], *each[-len(operands) :])] for each in (ours, theirs)]
            assert shapes[0] == shapes[1]
        elif op.startswith(("eig", "svd", "generalized_eigh")):  # Order and signs differ.
            values = 1 if op in ("svd", "svd_ex") else 0
            torch.testing.assert_close(*(each[values].abs().sort().values for each in (ours, theirs)))
        else:
            torch.testing.assert_close(ours[0], theirs[0])


@pytest.mark.parametrize("device", bars.TABLE)
def test_every_bar_is_a_case_that_its_op_takes(device):
    assert all(cases.is_defined(bar.case) for bar in bars.list_bars(device, ["torch", "jax"]))


@pytest.mark.parametrize(
    ("metric", "figure", "status"),
    [
        (bars.SPEEDUP, 3, "met"),
        (bars.SPEEDUP, 1, "missed"),
        (bars.OVER_FLOOR, 3, "missed"),
        (bars.OVER_FLOOR, 1, "met"),
        (bars.LEAD, None, "not measured"),
    ],
)
def test_verdict(metric, figure, status):
    bar = bars.Bar(bars.Section("", metric, []), Case("inv", (3, 3), "float32", 1), target=2)
    assert bars.Verdict(bar, bars.Reading(figure, "")).status == status


@pytest.mark.parametrize("data", ["half denormal", "all denormal"])
def test_denormal_inputs_hold_denormals(data):
    (A,) = cases.make_operands(Case("eigh", (4, 4), "float32", 32, data=data), "cpu")
    assert ((A != 0) & (A.abs() < torch.finfo(A.dtype).tiny)).float().mean() >= 0.5


def test_refused_batch_is_timed_on_a_slice(monkeypatch):
    def refuses_long_batches(A):
        if len(A) > 3000:
            raise RuntimeError("too long")
        return A

    monkeypatch.setattr(measure, "SLICE_SECONDS", float("inf"))
    peer, case = peers.Torch("cpu"), Case("inv", (2, 2), "float32", 10_000)
    peer.functions["inv"] = refuses_long_batches
    assert measure.enter_longest_slice(peer, case, cases.make_operands(case, "cpu")).matrices == 2048


def test_stalled_threads_leave_a_bar_unjudged(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "threads_run_freely", lambda patience: False)
    record, text = run(tmp_path, "--suite bars --ops inv --sizes 3 --batches 1 --peers torch")
    assert {bar["status"] for bar in record["bars"]} == {"not measured"}
    assert "DISTURBED" in text


def test_cliffs_are_steps_beyond_cubic_growth():
    def result(n, seconds):
        ours = measure.Measurement(timing.Timing(seconds, seconds, 1), 64, 0, 0, None)
        return measure.Result(Case("inv", (n, n), "float32", 64), {peers.OURS: ours})

    (cliff,) = report.cliffs([result(7, 1.0), result(8, 1.5), result(9, 6.0)])
    assert "9x9" in cliff


def test_peak_memory_sees_a_temporary():
    peak = memory.peak_on_cpu(lambda: torch.ones(2**24).sum())
    if peak is None:
        pytest.skip("the peak resident size cannot be reset on this system")
    assert peak > 2**25


def test_a_table_of_the_docs_is_replaced_between_its_marks(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "before\n<!-- table: one -->\nold\n<!-- end -->\n<!-- table: two -->\nkept\n<!-- end -->\n"
    )
    docs.write_table(page, "one", r"new \1")
    assert page.read_text().split("\n")[1:6:2] == ["<!-- table: one -->", "<!-- end -->", "kept"]
    assert r"new \1" in page.read_text()


def test_every_marked_table_has_a_source():
    marked = {name for page in docs.PAGES for name in docs.MARK.findall(page.read_text())}
    assert marked == {name for names in docs.MAKERS.values() for name in names}
