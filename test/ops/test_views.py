"""Any layout of the inputs gives the same answer, and no op writes to its inputs."""

import pytest
import torch

from .harness import (
    DIFFERENTIABLE,
    DOUBLE,
    SINGLE,
    assert_agree,
    assert_same,
    bind,
    bind_smooth,
    first_sample,
    gradients,
    note,
    over,
    random_like,
    rounding,
    samples,
    tensors_of,
)

pytestmark = pytest.mark.costly(10)


def conjugate_view(x):
    return x.conj_physical().conj()


def negative_view(x):
    return torch._neg_view(-x)


def column_major(x):
    return x.mT.contiguous().mT if x.ndim > 1 else x


def batch_innermost(x):
    reverse = tuple(reversed(range(x.ndim)))
    return x.permute(reverse).contiguous().permute(reverse)


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def padded_rows(x):
    return torch.cat([x, x], dim=-1)[..., : x.shape[-1]] if x.ndim else x


LAYOUTS = [conjugate_view, negative_view, column_major, batch_innermost, misaligned, padded_rows]


@over(dtypes=(torch.float32, torch.complex128))
def test_layouts(op, device, dtype):
    for sample in samples(op, device, dtype):
        f, inputs = bind(op, sample)
        expected = f(*inputs)
        for layout in LAYOUTS:
            # One operand at a time: two ignored signs would cancel.
            for index, x in enumerate(inputs):
                with note(sample.name, layout.__name__, "of operand", index):
                    actual = f(*inputs[:index], layout(x), *inputs[index + 1 :])
                    assert_agree(op.comparable(*actual), op.comparable(*expected), **rounding(dtype, sample))


@over(dtypes=(*SINGLE, *DOUBLE))
def test_expanded_batch(op, device, dtype):
    f, inputs = bind(op, first_sample(op, device, dtype))
    for index, x in enumerate(inputs):
        expanded = x[:1].expand_as(x)
        before, after = inputs[:index], inputs[index + 1 :]
        assert_agree(f(*before, expanded, *after), f(*before, expanded.contiguous(), *after))


@over(DIFFERENTIABLE, (torch.complex128, torch.float64), first_only=True)
def test_gradients_through_views(op, device, dtype):
    f, inputs = bind_smooth(op, op, first_sample(op, device, dtype, requires_grad=True))
    expected = gradients(f(*inputs), inputs)
    for layout in (conjugate_view, negative_view, batch_innermost):
        with note(layout.__name__):
            outputs = f(*map(layout, inputs))
            cotangents = [layout(x) for x in random_like(outputs)]
            assert_agree(torch.autograd.grad(outputs, inputs, cotangents), expected)


@over(dtypes=(*SINGLE, torch.bfloat16))
def test_inputs_are_left_alone(op, device, dtype):
    for sample in samples(op, device, dtype):
        f, inputs = bind(op, sample)
        # LAPACK works in place on column-major data, so that layout is the tempting one.
        for tensors in (inputs, [column_major(x) for x in inputs]):
            with note(sample.name):
                originals = [x.clone() for x in tensors]
                outputs = f(*tensors)
                assert_same(tensors, originals)
                storages = {x.untyped_storage().data_ptr() for x in tensors if x.numel()}
                assert not any(x.untyped_storage().data_ptr() in storages for x in outputs)


@over(DIFFERENTIABLE, SINGLE, first_only=True)
def test_backward_leaves_its_tensors_alone(op, device, dtype):
    for sample in samples(op, device, dtype, requires_grad=True, small=True):
        with note(sample.name):
            f, inputs = bind_smooth(op, op, sample)
            outputs = f(*inputs)
            cotangents = random_like(outputs)
            watched = [*tensors_of(sample), *outputs, *cotangents]
            originals = [x.detach().clone() for x in watched]
            first = torch.autograd.grad(outputs, inputs, cotangents, retain_graph=True)
            assert_same(watched, originals)
            assert_same(torch.autograd.grad(outputs, inputs, cotangents), first)
