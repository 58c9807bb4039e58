"""DTensors over two gloo processes.

Both run this file as a script, which goes through every check and writes down the outcomes.
"""

import datetime
import functools
import json
import os
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import torch_linalg_ext
from torch_linalg_ext import linalg
from torch_linalg_ext.testing import op_db

if not dist.is_available() or not dist.is_gloo_available():
    pytest.skip("this torch has no gloo", allow_module_level=True)

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import torch_linalg_ext.distributed

WORLD = 2
RAW = torch.ops.torch_linalg_ext
assert_close = torch.testing.assert_close


def general(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


def square(*batch, dtype=torch.float64):
    return general(*batch, 3, 3, dtype=dtype) + 3 * torch.eye(3)


def definite(*batch, dtype=torch.float64):
    A = square(*batch, dtype=dtype)
    return A @ A.mH / 9


def tall(*batch, dtype=torch.float64):
    return general(*batch, 4, 3, dtype=dtype)


def columns(*batch, dtype=torch.float64):
    return general(*batch, 3, 2, dtype=dtype)


def vectors(*batch, dtype=torch.float64):
    return general(*batch, 3, dtype=dtype)


# Each call, and the makers of its operands.
CALLS = {
    "solve": (linalg.solve, square, columns),
    "solve-vectors": (linalg.solve, square, vectors),
    "solve-right": (functools.partial(linalg.solve, left=False), square, tall),
    "solve-raw": (RAW.linalg_solve, square, columns),
    "solve_ex": (linalg.solve_ex, square, columns),
    "inv": (linalg.inv, square),
    "inv_ex": (linalg.inv_ex, square),
    "det": (linalg.det, square),
    "slogdet": (linalg.slogdet, square),
    "cholesky": (linalg.cholesky, definite),
    "cholesky_ex": (functools.partial(linalg.cholesky_ex, upper=True), definite),
    "cholesky_solve": (linalg.cholesky_solve, columns, square),
    "cholesky_solve-upper": (functools.partial(linalg.cholesky_solve, upper=True), columns, square),
    "solve_triangular": (functools.partial(linalg.solve_triangular, upper=True), square, columns),
    "lstsq": (lambda A, B: linalg.lstsq(A, B).solution, square, columns),
    "lu": (lambda A: linalg.lu(A)[1:], tall),
    "lu_solve": (lambda A, B: linalg.lu_solve(*linalg.lu_factor(A), B), square, columns),
    "cond": (linalg.cond, tall),
    "matrix_exp": (linalg.matrix_exp, square),
    "lstsq_ex": (lambda A, B: linalg.lstsq_ex(A, B).solution, square, vectors),
    "lu_factor": (linalg.lu_factor, tall),
    "lu_factor_ex": (linalg.lu_factor_ex, square),
    "cholesky_inverse": (linalg.cholesky_inverse, square),
    "cholesky_inverse_ex": (linalg.cholesky_inverse_ex, square),
    "cond_ex": (linalg.cond_ex, tall),
    "matrix_norm": (functools.partial(linalg.matrix_norm, ord=2), tall),
    "matrix_norm_ex": (functools.partial(linalg.matrix_norm_ex, ord="nuc"), tall),
    "norm": (functools.partial(linalg.norm, ord=-2, dim=(-2, -1)), tall),
    "matrix_power": (functools.partial(linalg.matrix_power, n=3), square),
    "matrix_power_ex": (functools.partial(linalg.matrix_power_ex, n=-2), square),
    "matrix_rank": (linalg.matrix_rank, tall),
    "matrix_rank_ex": (linalg.matrix_rank_ex, tall),
    "qr": (linalg.qr, tall),
    "qr-complete": (functools.partial(linalg.qr, mode="complete"), tall),
    "qr-r": (lambda A: linalg.qr(A, "r").R, tall),
    "eigh": (linalg.eigh, definite),
    "eigh-raw": (RAW.linalg_eigh, definite),
    "eigh_ex": (functools.partial(linalg.eigh_ex, UPLO="U"), definite),
    "eigvalsh": (linalg.eigvalsh, definite),
    "svd": (linalg.svd, tall),
    "svd_ex": (functools.partial(linalg.svd_ex, full_matrices=False), tall),
    "svdvals": (linalg.svdvals, tall),
    "pinv": (linalg.pinv, tall),
    "pinv-tolerance": (functools.partial(linalg.pinv, atol=torch.tensor(1e-9)), tall),
    "pinv_ex": (functools.partial(linalg.pinv_ex, hermitian=True), definite),
    "eig": (linalg.eig, square),
    "eig_ex": (linalg.eig_ex, square),
    "eigvals": (linalg.eigvals, square),
    "matrix_sqrth": (linalg.matrix_sqrth, definite),
    "matrix_logh": (linalg.matrix_logh, definite),
    "matrix_exph": (linalg.matrix_exph, definite),
    "matrix_powh": (functools.partial(linalg.matrix_powh, p=-1.5), definite),
    "apply_spectral": (functools.partial(linalg.apply_spectral, fn=torch.tanh), definite),
    "polar": (linalg.polar, tall),
    "nearest_rotation": (linalg.nearest_rotation, square),
    "eigvalsh_ex": (linalg.eigvalsh_ex, definite),
    "svdvals_ex": (linalg.svdvals_ex, tall),
    "eigvals_ex": (linalg.eigvals_ex, square),
    "matrix_sqrth_ex": (linalg.matrix_sqrth_ex, definite),
    "matrix_logh_ex": (linalg.matrix_logh_ex, definite),
    "matrix_exph_ex": (linalg.matrix_exph_ex, definite),
    "matrix_powh_ex": (functools.partial(linalg.matrix_powh_ex, p=torch.tensor(-1.5)), definite),
    "apply_spectral_ex": (functools.partial(linalg.apply_spectral_ex, fn=torch.tanh), definite),
    "polar_ex": (linalg.polar_ex, tall),
    "nearest_rotation_ex": (linalg.nearest_rotation_ex, square),
    "complex-constructor": (torch_linalg_ext.complex, square, square),
    "polar-constructor": (torch_linalg_ext.polar, square, square),
    "isclose": (functools.partial(torch_linalg_ext.isclose, rtol=0.5), square, square),
    "isclose-tolerance": (functools.partial(torch_linalg_ext.isclose, atol=torch.tensor(1.0)), tall, tall),
}
ONLY_REAL = ("nearest_rotation", "nearest_rotation_ex", "complex-constructor", "polar-constructor")


def call_from_traits(entry):
    traits = entry.traits
    sample = traits.arguments(torch.eye(3))
    places = [place for place, x in enumerate(sample) if isinstance(x, torch.Tensor)]

    def call(*tensors):
        given = dict(zip(places, tensors, strict=True))
        return entry.op(*(given.get(place, x) for place, x in enumerate(sample)), **traits.options)

    def make(place, *batch, dtype=torch.float64):
        return traits.arguments(traits.from_gaussian(general(*batch, 3, 3, dtype=dtype)))[place].clone()

    return call, *(functools.partial(make, place) for place in places)


# Every other op, as its entry describes it. An _ex form has the primitives of its plain one.
DERIVED = {
    name: call_from_traits(entry)
    for entry in op_db
    if entry.traits and (name := entry.name.removeprefix("linalg.")) not in CALLS and not name.endswith("_ex")
}


@functools.cache
def mesh(*shape):
    return init_device_mesh("cpu", shape or (WORLD,))


def spread(x, *placements):
    on = mesh() if len(placements) == 1 else mesh(1, WORLD)
    if placements == (Partial(),):
        return DTensor.from_local(x / WORLD, on, placements)
    return distribute_tensor(x.detach(), on, placements, src_data_rank=None)


def whole(x):
    """Gloo gathers no complex tensors on every torch, so their parts go one at a time."""
    local = x.detach().to_local()
    if not local.is_complex():
        return x.detach().full_tensor()
    layout = {"shape": x.shape, "stride": torch.empty(x.shape).stride()}
    parts = (
        DTensor.from_local(
            part.clone(memory_format=torch.contiguous_format), x.device_mesh, x.placements, **layout
        )
        for part in (local.real, local.imag)
    )
    return torch.complex(*map(whole, parts))


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple) else (result,)


def compare(function, operands, placements, *, communicates=False):
    """Checks values and gradients against those of plain tensors. Returns the DTensors' of both."""
    sharded = [spread(x, *as_tuple(p)).requires_grad_() for x, p in zip(operands, placements, strict=True)]
    expected = as_tuple(function(*operands))
    smooth = [i for i, y in enumerate(expected) if y.is_floating_point() or y.is_complex()]
    cotangents = [torch.randn_like(expected[i]) for i in smooth]

    with CommDebugMode() as forward:
        outputs = as_tuple(function(*sharded))
    assert_close([whole(y) for y in outputs], list(expected))
    assert communicates or forward.get_total_counts() == 0
    if not smooth:
        return outputs, ()

    def loss(operands):
        results = as_tuple(function(*operands))
        return sum((g.conj() * results[i]).real.sum() for i, g in zip(smooth, cotangents, strict=True))

    given = [spread(g, *outputs[i].placements) for i, g in zip(smooth, cotangents, strict=True)]
    with CommDebugMode() as backward:
        gradients = torch.autograd.grad([outputs[i] for i in smooth], sharded, given)
    # The loss depends on the phase of complex vectors, which torch.func does not check either.
    assert_close([whole(g) for g in gradients], torch.func.grad(loss)(operands))
    assert communicates or backward.get_total_counts() == 0
    return outputs, gradients


CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def check_each_call(function):
    for name, (call, *makers) in CALLS.items():
        CHECKS[f"{function.__name__}-{name}"] = functools.partial(function, name, call, makers)
    return function


@check_each_call
def uneven_batch_shards(name, call, makers):
    for dtype in (torch.float64,) if name in ONLY_REAL else (torch.float64, torch.complex128):
        operands = [make(5, dtype=dtype) for make in makers]
        outputs, gradients = compare(call, operands, [Shard(0)] * len(makers))
        assert all(x.placements == (Shard(0),) for x in (*outputs, *gradients))


for _name, (_call, *_makers) in DERIVED.items():
    CHECKS[f"uneven_batch_shards-{_name}"] = functools.partial(uneven_batch_shards, _name, _call, _makers)


@check_each_call
def matrix_shards(name, call, makers):
    compare(call, [make(5) for make in makers], [Shard(1)] * len(makers), communicates=True)


@check_each_call
def without_autograd(name, call, makers):
    operands = [make(5) for make in makers]
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            outputs = as_tuple(call(*(spread(x, Shard(0)) for x in operands)))
            assert_close([whole(y) for y in outputs], list(as_tuple(call(*operands))))
        assert all(y.placements == (Shard(0),) for y in outputs)


@check
def eig_backward():
    L, V = linalg.eig(square(5))
    operands = [torch.randn_like(L), torch.randn_like(V), L, V]
    compare(lambda *x: RAW.linalg_eig_backward(*x, False), operands, [Shard(0)] * 4)
    compare(lambda *x: RAW.linalg_eig_backward(None, *x, False), operands[1:], [Shard(0)] * 3)
    unchecked = RAW.linalg_eig_backward(*(spread(x, Shard(0)) for x in operands))
    assert_close(whole(unchecked), RAW.linalg_eig_backward(*operands, False))


@check
def an_empty_shard():
    compare(linalg.svd, [tall(1)], [Shard(0)])
    compare(linalg.solve, [square(1), columns(1)], [Shard(0), Shard(0)])


@check
def a_shared_operand_gets_a_partial_gradient():
    for A in (square(), square(1)):
        _, gradients = compare(linalg.solve_ex, [A, columns(5)], [Replicate(), Shard(0)])
        assert gradients[0].placements == (Partial(),)


@check
def a_fused_function():
    fused = torch_linalg_ext.fuse(lambda A, B: linalg.solve(A @ A, B).sin(), (None, 0), strict=True)
    outputs, gradients = compare(fused, [square(), columns(5)], [Replicate(), Shard(0)])
    assert (outputs[0].placements, gradients[0].placements) == ((Shard(0),), (Partial(),))


@check
def batches_align_from_the_right():
    (X,), _ = compare(linalg.solve, [square(5), columns(2, 5)], [Shard(0), Shard(1)])
    assert X.placements == (Shard(1),)


@check
def operands_that_disagree():
    compare(linalg.solve, [square(2, 5), columns(2, 5)], [Shard(0), Shard(1)], communicates=True)
    compare(linalg.solve, [square(1), columns(5)], [Shard(0), Shard(0)], communicates=True)
    compare(linalg.solve, [square(5), columns(5)], [Shard(0), Replicate()], communicates=True)


@check
def replicated_and_partial_inputs():
    compare(linalg.inv, [square(5)], [Replicate()])
    compare(linalg.inv, [square(5)], [Partial()], communicates=True)
    compare(linalg.det, [square()], [Shard(1)], communicates=True)


@check
def a_mesh_of_two_dimensions():
    placements = [(Shard(0), Shard(1)), (Shard(0), Replicate())]
    (X,), _ = compare(linalg.solve, [square(2, 5), columns(2, 1)], placements)
    assert X.placements == (Shard(0), Shard(1))


@check
def matrices_that_go_to_aten():
    compare(linalg.svdvals, [general(3, 34, 33)], [Shard(0)])


def second_derivatives():
    def second(A):
        (gradient,) = torch.autograd.grad(linalg.det(A.requires_grad_()).square().sum(), A, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), A)[0]

    A = square(4)
    assert_close(whole(second(spread(A, Shard(0)))), second(A))


if torch.__version__ >= "2.13":  # in 2.11, the backward of DTensor.to_local is not differentiable
    check(second_derivatives)


@check
def low_precision():
    compare(linalg.solve, [square(5).bfloat16(), columns(5).bfloat16()], [Shard(0), Shard(0)])


@check
def sharded_tolerances():
    A, rtol = tall(5), torch.linspace(0, 1, 5)
    actual = linalg.pinv(spread(A, Shard(0)), rtol=spread(rtol, Shard(0)))
    assert_close(whole(actual), linalg.pinv(A, rtol=rtol))


@check
def allclose_sees_every_shard():
    a = square(5)
    b = a.clone()
    assert torch_linalg_ext.allclose(spread(a, Shard(0)), spread(b, Shard(0))) is True
    b[4, 0, 0] += 1
    assert torch_linalg_ext.allclose(spread(a, Shard(0)), spread(b, Shard(0))) is False
    assert torch_linalg_ext.allclose(spread(a, Shard(1)), spread(b, Replicate()), atol=torch.tensor(2.0))


@check
def failure_stays_with_its_shard():
    A = square(4)
    A[3] = 0
    assert whole(linalg.inv_ex(spread(A, Shard(0))).info).tolist() == [0, 0, 0, 1]
    if dist.get_rank() == 0:
        assert linalg.inv(spread(A, Shard(0))).to_local().isfinite().all()
    else:
        with pytest.raises(torch.linalg.LinAlgError, match="Batch element 1"):
            linalg.inv(spread(A, Shard(0)))


@check
def wrong_mixtures_raise():
    with pytest.raises(RuntimeError, match=r"plain tensor of shape \(4, 3, 2\)"):
        linalg.solve(spread(square(4), Shard(0)), columns(4))
    with pytest.raises(RuntimeError, match="same mesh"):
        linalg.solve(spread(square(4), Shard(0)), spread(columns(4), Shard(0), Replicate()))


@check
def compiled():
    solve = torch.compile(linalg.solve, backend="aot_eager", fullgraph=True)
    A, B = square(4).requires_grad_(), columns(4)
    sharded = spread(A, Shard(0)).requires_grad_()
    X, expected = solve(sharded, spread(B, Shard(0))), linalg.solve(A, B)
    X.square().sum().backward()
    expected.square().sum().backward()
    assert_close((whole(X), whole(sharded.grad)), (expected, A.grad))


@check
def under_override():
    with torch_linalg_ext.override():
        (X,), _ = compare(torch.linalg.pinv, [tall(5)], [Shard(0)])
    assert X.placements == (Shard(0),)


def work(rank, directory):
    torch.set_num_threads(1)
    store, timeout = (directory / "store").as_uri(), datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store, timeout, WORLD, rank)
    outcomes = {}
    for name, function in CHECKS.items():
        torch.manual_seed(0)
        try:
            function()
            outcomes[name] = ""
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
    (directory / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


def test_every_op_has_a_call():
    called = {name.partition("-")[0] for name in CALLS | DERIVED}
    assert called >= {name.removesuffix("_ex") for name in linalg.__all__ if name.islower()}


@pytest.mark.costly(0)
def test_two_processes(tmp_path):
    """One test for all checks, so that parallel test runners start the processes only once."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    package_parent = Path(torch_linalg_ext.__file__).parents[1]
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(package_parent)}
    workers = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=env) for rank in range(WORLD)
    ]
    try:
        codes = [worker.wait(timeout=600) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    assert codes == [0] * WORLD
    for rank in range(WORLD):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        assert list(outcomes) == list(CHECKS)
        failures = [f"{name}, in process {rank}:\n{error}" for name, error in outcomes.items() if error]
        assert not failures, "\n".join(failures)


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
