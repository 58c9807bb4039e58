"""Primitives: the private ops that compute.

A primitive's leading arguments are tensors, each a batch of matrices, vectors or numbers; the batches
broadcast, and every output has the broadcast batch. From that one declaration follow its fake kernel,
its batching rule and its sharding. Public ops (operator.py) check arguments and reduce them to this form.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from . import private
from .autograd import Call, register_derivatives
from .inspection import is_unwatched

NAMESPACE = "torch_linalg_ext"
LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")

Tensors = tuple[Any, ...]  # of tensors; None stands for a zero derivative or an all-zero `info`
Spec = tuple[Sequence[int], torch.dtype]  # one output's shape without the batch, and its dtype


def define(schema: str) -> Any:
    """Defines an op of ours and returns its overload."""
    name, _, overload = schema[: schema.index("(")].partition(".")
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(getattr(getattr(torch.ops, NAMESPACE), name), overload or "default")


class Primitive:
    schema: str
    ranks: tuple[int, ...]  # of the tensor arguments: 2 for matrices, 1 for vectors, else 0
    differentiable: ClassVar[bool] = True

    # How a tensor subclass runs primitives, if not through the dispatcher: handler(primitive, args).
    subclass_handlers: ClassVar[dict[type, Callable[[Any, tuple[Any, ...]], Tensors]]] = {}

    def specs(self, *args: Any) -> list[Spec]:
        raise NotImplementedError

    def compute(self, *args: Any) -> Tensors:
        """The outputs for plain tensors, in any layout."""
        raise NotImplementedError

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        """The tensors that the derivatives need."""
        raise NotImplementedError

    def vjp(self, call: Call, *cotangents: Any) -> Tensors:
        """The operands' gradients, which autograd sums over broadcast dimensions."""
        raise NotImplementedError

    def jvp(self, call: Call, *tangents: Any) -> Tensors:
        raise NotImplementedError

    # What autograd calls. Subclasses wrap the three methods above here.

    def remember(self, operands: Tensors, options: tuple[Any, ...], outputs: Tensors) -> Tensors:
        return self.save(operands, outputs)

    def pull_back(self, call: Call, cotangents: Tensors) -> Tensors:
        return self.vjp(call, *cotangents)

    def push_forward(self, call: Call, tangents: Tensors) -> Tensors:
        return self.jvp(call, *tangents)

    def __init__(self) -> None:
        self.op = define(self.schema)
        LIBRARY.impl(self.op, self._kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(self.op, self.fake, lib=LIBRARY)
        torch.library.register_vmap(self.op, self.batched, lib=LIBRARY)
        if self.differentiable:
            register_derivatives(LIBRARY, self)
        else:
            LIBRARY.impl(self.op, torch.library.fallthrough_kernel, "Autograd")

    def __call__(self, *args: Any) -> Tensors:
        """Runs under whatever autograd, transforms and tracers there are."""
        operands = args[: len(self.ranks)]
        if (
            not torch.compiler.is_compiling()
            and all(map(is_unwatched, operands))
            and not private.is_function_mode_enabled()
        ):
            return tuple(y if y is None else _canonical(y) for y in self.compute(*args))
        for operand in operands:
            if type(operand) in self.subclass_handlers:
                return self.subclass_handlers[type(operand)](self, args)
        outputs = self.op(*args)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def batch_shape(self, args: Sequence[Any]) -> torch.Size:
        shapes = [x.shape[: x.ndim - rank] for x, rank in zip(args, self.ranks, strict=False)]
        return shapes[0] if len(shapes) == 1 else broadcast_shapes(*shapes)

    def fake(self, *args: Any) -> Any:
        batch = self.batch_shape(args)
        return _returned(
            [args[0].new_empty((*batch, *shape), dtype=dtype) for shape, dtype in self.specs(*args)]
        )

    def _kernel(self, *args: Any) -> Any:
        # Under __torch_dispatch__ these two keys are off, and `compute` may make such views.
        with (
            private.set_key_excluded(private.DispatchKey.Conjugate, False),
            private.set_key_excluded(private.DispatchKey.Negative, False),
            torch.no_grad(),
            private.set_forward_grad_enabled(False),
        ):
            outputs = [
                args[0].new_zeros(self.batch_shape(args), dtype=torch.int32) if y is None else _canonical(y)
                for y in self.compute(*args)
            ]
        return _returned(outputs)

    def batched(self, _: Any, in_dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        """The batching rule: the mapped dimension becomes the outermost one of the batch."""
        operands = list(zip(args, in_dims, self.ranks, strict=False))
        depth = max(x.ndim - rank - (dim is not None) for x, dim, rank in operands)
        moved = []
        for x, dim, rank in operands:
            if dim is not None:
                x = x.movedim(dim, 0)
                while x.ndim < 1 + depth + rank:
                    x = x.unsqueeze(1)
            moved.append(x)
        outputs = self.op(*moved, *args[len(moved) :])
        return outputs, (0,) * len(outputs) if isinstance(outputs, tuple) else 0


class _Composite(NamedTuple):
    """A function of batches, as a subclass's handler sees a primitive."""

    function: Callable[..., Tensor]
    ranks: tuple[int, ...]

    def __call__(self, *operands: Tensor | None) -> Tensors:
        return (self.function(*operands),)


def on_batches(function: Callable[..., Tensor], ranks: tuple[int, ...], *operands: Tensor | None) -> Any:
    """function(*operands), which a subclass that has a handler runs on its plain parts."""
    for operand in operands:
        if type(operand) in Primitive.subclass_handlers:
            return Primitive.subclass_handlers[type(operand)](_Composite(function, ranks), operands)[0]
    return function(*operands)


def broadcast_shapes(*shapes: Sequence[int]) -> torch.Size:
    """torch.broadcast_shapes, at a tenth of its cost where the sizes are not symbolic."""
    if any(type(size) is not int for shape in shapes for size in shape):
        return torch.Size(torch.broadcast_shapes(*map(tuple, shapes)))
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for position, size in enumerate(shape, len(result) - len(shape)):
            if result[position] == 1:
                result[position] = size
            elif size not in (1, result[position]):
                raise RuntimeError(f"the shapes {shapes} do not broadcast")
    return torch.Size(result)


def _canonical(y: Tensor) -> Tensor:
    """y with the layout that the fake kernel promises."""
    return y.resolve_conj().contiguous()


def _returned(outputs: Sequence[Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
