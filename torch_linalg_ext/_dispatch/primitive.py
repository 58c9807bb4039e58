"""Primitives: the private ops that compute.

A primitive's leading arguments are tensors, each a batch of matrices, vectors or numbers; the batches
broadcast, and every output has the broadcast batch. From that one declaration follow its fake kernel,
its batching rule and its sharding. Public ops (operator.py) check arguments and reduce them to this form.

A primitive either names a `kernel`, whose signature gives its ranks and shapes, and a fallback `by_aten`;
or it has `ranks`, `specs` and a `compute` of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from . import private, thread
from .autograd import Call, Differentiable, beneath_autograd
from .compile_cache import tag_cache_keys
from .inspection import are_unwatched
from .kernel import Kernel, Spec, Tensors
from .shapes import broadcast_shapes, with_mapped_first
from .unused import spare_unused

NAMESPACE = "torch_linalg_ext"
LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")


def define(schema: str) -> Any:
    """Defines an op of ours and returns its overload."""
    name, _, overload = schema[: schema.index("(")].partition(".")
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(getattr(getattr(torch.ops, NAMESPACE), name), overload or "default")


# What must hold for replayed launches to stand (replay.py): no matrix fails; the last output is finite or,
# if it is `info`, zero.
UNLESS_FAILED, IF_CLEAN = 1, 2


class Primitive(Differentiable):
    schema: str  # a bool argument that has the name of one of the kernel's options sets it
    kernel: Kernel | None = None
    ranks: tuple[int, ...]  # of the tensor arguments: 2 for matrices, 1 for vectors, else 0
    differentiable: ClassVar[bool] = True
    # Whether the gradient can be infinite, so that a zero cotangent must be kept from making it NaN.
    spares_unused: ClassVar[bool] = True
    # Whether `compute` only launches kernels, as the metadata say, unless a matrix fails. A class that
    # changes how it computes must claim that again.
    only_launches: ClassVar[bool] = True

    defined: ClassVar[list["Primitive"]] = []

    # How a tensor subclass runs primitives, if not through the dispatcher: handler(primitive, args).
    subclass_handlers: ClassVar[dict[type, Callable[[Any, tuple[Any, ...]], Tensors]]] = {}

    def __init_subclass__(cls) -> None:
        if "only_launches" not in vars(cls) and vars(cls).keys() & {"compute", "planned", "checked"}:
            cls.only_launches = False

    def replay_conditions(self, args: tuple[Any, ...]) -> int | None:
        """Those on which the call's launches stand for `compute`; None if they never do."""
        return 0 if self.only_launches else None

    def flags(self, args: Sequence[Any]) -> int:
        """The kernel's options that a call's arguments set."""
        flags = 0
        for position, bit in self._option_bits:
            if position < len(args) and args[position]:  # the dispatcher leaves out defaults
                flags |= bit
        return flags

    def specs(self, *args: Any) -> list[Spec]:
        assert self.kernel
        return self.kernel.specs(self.flags(args), *args[: len(self.ranks)])

    def compute(self, *args: Any) -> Tensors:
        """The outputs for plain tensors, in any layout."""
        return self.planned(0, args)

    def planned(self, flags: int, args: tuple[Any, ...]) -> Tensors:
        """The kernel's outputs, or the fallback's where the plan says so."""
        assert self.kernel
        if self._option_bits:
            flags |= self.flags(args)
        outputs = self.kernel(flags, *args[: len(self.ranks)])
        if outputs is not None:
            return outputs
        current = thread.current
        previous, current.wants_torch = current.wants_torch, True
        try:
            with private.disable_autocast():
                results = self.by_aten(*args)
        finally:
            current.wants_torch = previous
        return tuple([y.detach() for y in results])  # so that none is a view

    def by_aten(self, *args: Any) -> Tensors:
        raise NotImplementedError

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        """The tensors that the derivatives need."""
        raise NotImplementedError

    def vjp(self, call: Call, *cotangents: Any) -> Tensors:
        """The operands' gradients, which autograd sums over broadcast dimensions."""
        raise NotImplementedError

    def fused_vjp(self, call: Call, *cotangents: Any) -> Tensors | None:
        """`vjp` by a kernel, with zero for a zero cotangent; None if there is no kernel for this call.
        It is asked only when the gradient will be neither traced nor differentiated."""
        return None

    def jvp(self, call: Call, *tangents: Any) -> Tensors:
        raise NotImplementedError

    # What autograd calls. Subclasses wrap the methods above here.

    def remember(self, operands: Tensors, options: tuple[Any, ...], outputs: Tensors) -> Tensors:
        return self.save(operands, outputs)

    def pull_back(self, call: Call, cotangents: Tensors) -> Tensors:
        if not call.unwatched:
            return self._by_formula(call, cotangents)
        if (fused := self.fused_vjp(call, *cotangents)) is not None:
            return fused
        with private.set_forward_grad_enabled(False):  # so that no primitive has to look for tangents
            return self._by_formula(call, cotangents)

    def _by_formula(self, call: Call, cotangents: Tensors) -> Tensors:
        gradients = self.vjp(call, *cotangents)
        if not self.spares_unused:
            return gradients
        given = [(g, g.ndim - call.batch_dims) for g in cotangents if g is not None]
        return tuple(spare_unused(g, rank, given) for g, rank in zip(gradients, self.ranks, strict=False))

    def push_forward(self, call: Call, tangents: Tensors) -> Tensors:
        return self.jvp(call, *tangents)

    def __init__(self) -> None:
        self.op = define(self.schema)
        self.defined.append(self)
        if self.kernel:
            self.ranks, bits = self.kernel.ranks, self.kernel.bits
            names = [argument.name for argument in private.schema_arguments(self.op)]
            self._option_bits = [(place, bits[name]) for place, name in enumerate(names) if name in bits]
        LIBRARY.impl(self.op, self._kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(self.op, self.fake, lib=LIBRARY)
        torch.library.register_vmap(self.op, self.batched, lib=LIBRARY)
        if self.differentiable:
            self.attach(LIBRARY)
        else:
            LIBRARY.impl(self.op, torch.library.fallthrough_kernel, "Autograd")

    def recorded(self, *args: Any) -> Any:
        """Computes and, if an operand requires grad, records that: for a plain call in grad mode."""
        operands = args[: len(self.ranks)]
        if self.differentiable and private.any_requires_grad(*operands):
            chosen = self.for_backward(args)
            return chosen.node((chosen.facts(operands, args[len(operands) :]), None), *operands)
        return self.compute(*args)

    def __call__(self, *args: Any) -> Tensors:
        """Runs under whatever autograd, transforms and tracers there are."""
        operands = args[: len(self.ranks)]
        if not torch.compiler.is_compiling() and are_unwatched(*operands):
            return tuple([y if y is None else _canonical(y) for y in self.compute(*args)])
        for operand in operands:
            if type(operand) in self.subclass_handlers:
                return self.subclass_handlers[type(operand)](self, args)
        twins = thread.current.twins
        outputs = (twins.get(self, self) if twins else self).op(*args)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def batch_shape(self, args: Sequence[Any]) -> torch.Size:
        shapes = [x.shape[: x.ndim - rank] for x, rank in zip(args, self.ranks, strict=False)]
        return shapes[0] if len(shapes) == 1 else broadcast_shapes(*shapes)

    def fake(self, *args: Any) -> Any:
        tag_cache_keys()
        batch = self.batch_shape(args)
        outputs = [args[0].new_empty((*batch, *shape), dtype=dtype) for shape, dtype in self.specs(*args)]
        return _returned([self.laid_out(y, args) for y in outputs])

    def laid_out(self, y: Tensor, args: tuple[Any, ...]) -> Tensor:
        """An output with the layout that tracers are promised."""
        return _canonical(y)

    def _kernel(self, *args: Any) -> Any:
        return _returned(beneath_autograd(self._as_promised, args))

    def _as_promised(self, args: tuple[Any, ...]) -> list[Tensor]:
        return [
            args[0].new_zeros(self.batch_shape(args), dtype=torch.int32)
            if y is None
            else self.laid_out(y, args)
            for y in self.compute(*args)
        ]

    def batched(self, _: Any, in_dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        """The batching rule: the mapped dimension becomes the outermost one of the batch."""
        moved, _ = with_mapped_first(args, in_dims, self.ranks)
        outputs = self.op(*moved, *args[len(moved) :])
        return outputs, (0,) * len(outputs) if isinstance(outputs, tuple) else 0


class _Composite(NamedTuple):
    """A function of batches, as a subclass's handler sees a primitive."""

    function: Callable[..., Any]
    ranks: tuple[int, ...]

    def __call__(self, *operands: Tensor | None) -> Tensors:
        result = self.function(*operands)
        return result if isinstance(result, tuple) else (result,)


def on_batches(function: Callable[..., Any], ranks: tuple[int, ...], *operands: Tensor | None) -> Any:
    """function(*operands), one tensor or more, which a subclass with a handler runs on its plain parts."""
    for operand in operands:
        if type(operand) in Primitive.subclass_handlers:
            results = Primitive.subclass_handlers[type(operand)](_Composite(function, ranks), operands)
            return results[0] if len(results) == 1 else results
    return function(*operands)


def _canonical(y: Tensor) -> Tensor:
    return y.resolve_conj().contiguous()


def _returned(outputs: Sequence[Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
