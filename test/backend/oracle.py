"""A compiled function beside the same function in eager mode, on torch's own kernels."""

import torch

import torch_linalg_ext


def compiled(function, **settings):
    return torch.compile(function, backend="torch_linalg_ext", **settings)


def randn(*shape, grad=True):
    return torch.randn(shape, dtype=torch.float64, requires_grad=grad)


def _outcome(function, inputs):
    """The outputs, the gradients, and the inputs as the call has left them."""
    own = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in inputs]
    own = [y.copy_(x.detach()).requires_grad_(x.requires_grad) for y, x in zip(own, inputs, strict=True)]
    torch.manual_seed(1)
    outputs = function(*own)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    learned, moving = [x for x in own if x.requires_grad], [y for y in outputs if y.requires_grad]
    cotangents = [torch.randn(y.shape, dtype=y.dtype).to(y.device) for y in moving]
    gradients = torch.autograd.grad(moving, learned, cotangents, materialize_grads=True) if moving else ()
    return outputs, gradients, own


def _layouts(tensors):
    """Their strides, and which of them share memory."""
    memories = [x.untyped_storage().data_ptr() for x in tensors]
    strides = [[step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1] for x in tensors]
    return strides, [memories.index(memory) for memory in memories], [x.requires_grad for x in tensors]


def check(function, *inputs, run=None, tolerance=1e-9, **settings):
    """Returns the report. `run` is the function, if it has been compiled already."""
    with torch_linalg_ext.report() as report:
        actual = _outcome(run or compiled(function, **settings), inputs)
    expected = _outcome(function, inputs)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert _layouts(actual[0] + actual[2]) == _layouts(expected[0] + expected[2])
    return report


def fused_ops(report):
    return [op for region in report.regions for op in region.ops]


def left_ops(report):
    return [boundary.op for boundary in report.boundaries]
