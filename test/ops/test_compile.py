"""opcheck, torch.compile and torch.export."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from torch_linalg_ext import isclose, linalg
from torch_linalg_ext._dispatch import plan

from .harness import (
    DEVICES,
    DISTINCT,
    OPS,
    SINGLE,
    assert_agree,
    assert_same,
    bind,
    bind_smooth,
    first_sample,
    function,
    gradients,
    inexact,
    note,
    over,
    raw,
    samples,
)

WITH_RAW_OP = [op for op in DISTINCT if op.raw_name]
LOOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def with_batch(tensors, size):
    """The tensors of an op's first sample, with another length for their batch of 2."""
    return tuple(
        torch.cat([x.detach()] * size)[:size].clone().requires_grad_(x.requires_grad) for x in tensors
    )


class RecordPrimitives(TorchDispatchMode):
    """Keeps the first call of each of the package's ops that reaches a kernel."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "torch_linalg_ext":
            self.calls.setdefault(func, (args, kwargs or {}))
        return func(*args, **(kwargs or {}))


def passes(op, args, kwargs, tests):
    return set(torch.library.opcheck(op, args, kwargs, test_utils=tests).values()) == {"SUCCESS"}


@over(WITH_RAW_OP, SINGLE, first_only=True)
@pytest.mark.costly(4)
def test_opcheck(op, device, dtype):
    # opcheck's own loss depends on the phases of complex eigenvectors, which eager eig rightly refuses.
    requires_grad = op.supports_autograd and op.name != "linalg.eig"
    sample = first_sample(op, device, dtype, requires_grad)
    tests = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    # The schema test calls any product with a conjugate view a mutation, and eig_backward's body has one.
    # test_inputs_are_left_alone covers that op.
    if op.name != "linalg.eig_backward":
        tests.append("test_schema")
    assert passes(raw(op, sample), (sample.input, *sample.args), sample.kwargs, tests)


@over(DISTINCT, (torch.complex64, torch.float32), first_only=True)
def test_opcheck_of_the_primitives(op, device, dtype):
    """The raw ops are composites: the schemas and fake kernels to check belong to the ops they call."""
    for sample in samples(op, device, dtype, op.supports_autograd, small=True):
        with plan.forced(insist=True), RecordPrimitives() as recorder:
            if op.supports_autograd:
                f, inputs = bind_smooth(op, op, sample)
                gradients(f(*inputs), inputs)
            else:
                op(sample.input, *sample.args, **sample.kwargs)
        assert recorder.calls
        for primitive, call in recorder.calls.items():
            with note(sample.name, primitive):
                args, kwargs = tree_map_only(torch.Tensor, torch.detach, call)
                assert passes(primitive, args, kwargs, ["test_schema", "test_faketensor"])


@pytest.mark.usefixtures("fresh_compiler")
@over(DISTINCT, SINGLE, first_only=True)
@pytest.mark.costly(4)
def test_compile(op, device, dtype):
    sample = first_sample(op, device, dtype, op.supports_autograd)
    if op.supports_autograd:
        f, inputs = bind_smooth(op, op.op, sample, torch.is_tensor)
    else:
        f, inputs = bind(function(op, sample), sample)
    compiled = torch.compile(f, backend="aot_eager", fullgraph=True, dynamic=True)
    for size, stance in [(7, "default"), (19, "fail_on_recompile")]:
        tensors = with_batch(inputs, size)
        with torch.compiler.set_stance(stance):
            actual = compiled(*tensors)
        expected = f(*tensors)
        assert_agree(actual, expected, **LOOSE)
        if op.supports_autograd:
            leaves = inexact(tensors)
            assert_agree(gradients(actual, leaves), gradients(expected, leaves), **LOOSE)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_plain_form_still_raises(device):
    compiled = torch.compile(lambda A: linalg.inv(A) + 1, backend="aot_eager", fullgraph=True)
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        compiled(torch.zeros(3, 3, device=device))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.costly(0)
def test_inductor(device):
    """Inductor asserts the strides that the fake kernels promise, and reuses the buffers around each op."""

    def f(A, B):
        X = linalg.solve(A, B)
        L = linalg.cholesky(A)
        return X, L, linalg.eigvalsh(A), isclose(X, B, atol=0.5)

    compiled = torch.compile(f, backend="inductor", fullgraph=True, dynamic=True)
    A = first_sample(OPS["linalg.cholesky"], device, torch.float32, requires_grad=True).input
    (B,) = first_sample(OPS["linalg.solve"], device, torch.float32, requires_grad=True).args
    for size in (7, 19):
        tensors = with_batch((A, B), size)
        actual, expected = compiled(*tensors), f(*tensors)
        assert_agree(actual, expected, **LOOSE)
        assert_agree(gradients(actual[:-1], tensors), gradients(expected[:-1], tensors), **LOOSE)


@over(dtypes=SINGLE, first_only=True)
@pytest.mark.costly(20)
def test_export(op, device, dtype):
    if op.name.startswith("linalg.apply_spectral") and torch.__version__ < "2.13":
        pytest.skip("this torch cannot export forward-mode AD")
    sample = first_sample(op, device, dtype)
    f, inputs = bind(function(op, sample), sample)

    class Module(torch.nn.Module):
        def forward(self, tensors):
            return f(*tensors)

    batch = torch.export.Dim("batch", min=5)
    program = torch.export.export(
        Module(), (with_batch(inputs, 7),), dynamic_shapes=(tuple({0: batch} for _ in inputs),)
    )
    assert any(str(node.target).startswith("torch_linalg_ext.") for node in program.graph.nodes)
    tensors = with_batch(inputs, 19)
    assert_same(program.module()(tensors), f(*tensors))
