"""What becomes a region, and what ends one."""

import inspect

import kornia
import pytest
import roma
import torch

import torch_linalg_ext
from benchmarks import workloads

from .oracle import check, compiled, fused_ops, left_ops, randn


def smooth(A):
    return torch.linalg.solve(A @ A.mT + torch.eye(3, dtype=A.dtype, device=A.device), A).sin()


def batches(report):
    return [region.batch for region in report.regions]


def test_a_whole_program_is_one_region(backend):
    inputs = [x.detach().double().to(backend.device).requires_grad_() for x in workloads.SPLATS.inputs(50)]
    report = check(workloads.splat_projection, *inputs, tolerance=1e-7)
    assert (batches(report), report.boundaries) == ([(50,)], [])


MIXERS = {
    "mean": lambda A: A - A.mean(0, keepdim=True) * A.mean(0),
    "roll": lambda A: A.roll(1, 0),
    "cumsum": lambda A: A.cumsum(0),
    "arange": lambda A: A + torch.arange(len(A))[:, None, None],
    "reshape": lambda A: A.mT.reshape(3, len(A), 3).transpose(0, 1) + A,
}


@pytest.mark.usefixtures("fuses_all")
@pytest.mark.parametrize("name", MIXERS)
def test_an_op_that_mixes_items_ends_the_region(name):
    def function(A):
        return MIXERS[name](A.sin().cumsum(-1)).cos().cumsum(-2)

    check(function, randn(3, 3, 3))
    report = check(function, randn(40, 3, 3), dynamic=False)
    assert name in left_ops(report) or len(report.regions) > 1
    assert {"sin", "cos"} <= set(fused_ops(report))


def test_the_report_names_each_boundary_and_its_line():
    def function(A):
        B = smooth(A).roll(1, 0)
        return smooth(B)

    report, line = check(function, randn(40, 3, 3)), inspect.getsourcelines(function)[1] + 1
    assert batches(report) == [(40,), (40,)]
    assert [(x.op, x.place) for x in report.boundaries] == [("roll", f"{__file__}:{line}")]
    assert f"boundary: roll at {__file__}:{line}: it mixes items" in str(report)
    assert "region: 4 ops on a batch of 40" in str(report)


@pytest.mark.parametrize(
    ("shapes", "function", "batch"),
    [
        ([(4, 50, 3, 3)], smooth, (4, 50)),
        ([(3, 3, 50)], lambda A: smooth(A.movedim(-1, 0)).movedim(0, 1).contiguous(), (50,)),
        ([(5, 360)], lambda x: smooth(x.view(-1, 3, 3)).reshape(5, -1) * 2, (5, 40)),
        ([(40, 1, 3, 3), (50, 3, 3)], lambda A, B: smooth(torch.einsum("...ij,...jk", A, B)), (40, 50)),
        ([(1, 3, 3)], lambda A: smooth(smooth(A)), ()),
    ],
)
def test_the_batch_may_be_any_dimensions(shapes, function, batch):
    report = check(function, *(randn(*shape) for shape in shapes))
    assert (batches(report), report.boundaries) == ([batch], [])


def test_a_gather_starts_a_region_and_a_sum_ends_it(backend):
    def energy(vertices, corners):
        A = smooth(vertices[corners])
        return A.square().sum(), (A * 2).mean((0, 2))

    vertices, corners = randn(100, 3).to(backend.device), torch.randint(-100, 100, (70, 3)).to(backend.device)
    report = check(energy, vertices, corners)
    assert (batches(report), report.boundaries) == ([(70,)], [])
    if backend.device == "cpu":
        with pytest.raises(IndexError, match="out of bounds"):
            compiled(energy)(vertices, corners + 1000)


@pytest.mark.usefixtures("fuses_all")
def test_a_table_with_the_batch_on_both_sides():
    def function(x):
        return (x @ x.T)[:, (x[0] > 0).long()] * 2

    assert "getitem" in left_ops(check(function, randn(40, 3)))


@pytest.mark.parametrize("how", ["dynamic", "marked"])
def test_a_new_batch_size_compiles_nothing(how):
    def function(A, factor):
        B = smooth(A.view(-1, 3, 3)) * factor
        return smooth(B - B.roll(1, 0)).sum(-1) / len(A)

    run, first = compiled(function, dynamic=how == "dynamic" or None), randn(5, 2, 3, 3, grad=False)
    if how == "marked":
        torch._dynamo.mark_dynamic(first, 0)
    run(first, 0.5)
    with torch.compiler.set_stance("fail_on_recompile"), torch_linalg_ext.report() as report:
        for count in (3, 2, 100):
            A, factor = randn(count, 2, 3, 3, grad=False), count / 7 if how == "dynamic" else 0.5
            torch.testing.assert_close(run(A, factor), function(A, factor))
    assert fused_ops(report).count("linalg_solve") == 2
    assert left_ops(report) == ["roll", "truediv"]


def test_a_batch_whose_size_is_computed():
    def function(x):
        return smooth(x.view(-1, 3, 3)[1:]) @ x[:9].view(3, 3)

    run = compiled(function, dynamic=True)
    for count, stance in ((50, "default"), (7, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert fused_ops(check(function, randn(9 * count), run=run))[-2:] == ["sin", "matmul"]


def test_large_layers_stay_with_torch():
    report = check(workloads.transformer, *workloads.TRANSFORMER.inputs(2), tolerance=0)
    assert not report.regions


def test_what_fuse_refuses_runs_on_torch():
    report = check(lambda A: smooth(torch.special.i0(smooth(A))), randn(40, 3, 3))
    assert len(report.regions) == 2
    assert [(x.op, x.reason[:15]) for x in report.boundaries] == [("special_i0", "fuse refuses it")]


def test_what_is_left_is_routed():
    report = check(torch.linalg.inv, randn(500, 3, 3) + 5 * torch.eye(3))
    assert not report.regions
    assert [(row.op, row.ours, row.torch) for row in report.rows] == [("linalg.inv", 1, 0)]


def test_kornias_triangulation():
    cameras = [torch.eye(3, 4) + 0.3 * randn(2, 3, 4) for _ in range(2)]
    report = check(
        kornia.geometry.triangulate_points, *cameras, randn(2, 40, 2), randn(2, 40, 2), tolerance=1e-6
    )
    assert (2, 40) in batches(report)
    assert "linalg_eigh" in fused_ops(report)


def test_romas_edits_in_place():
    assert not check(roma.unitquat_to_rotmat, randn(3, 4)).boundaries
