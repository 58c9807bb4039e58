"""What the primitives of eigh, svd and eig share, with and without their vectors."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from .._dispatch import private
from .._dispatch.autograd import Call
from .._dispatch.failure import ANY_PHASE, MASKED, QUIET, QUIET_EX, Fallible, Policy
from .._dispatch.functions import is_in_first_pass
from .._dispatch.inspection import is_capturing
from .._dispatch.kernel import OMIT_CLEAN_INFO, Kernel, Tensors
from .._dispatch.operator import Run
from . import ties
from .higher_order import Basis, coupled, unknown_curvature
from .spectrum import phase_error
from .ties import WARN_IF_TIED, is_worth_reading


def holds_ties(call: Call) -> bool:
    """Whether a formula made this call. Tied vectors then have a tangent, in which they do not turn."""
    return call.options[-2:] == QUIET


def fused_backward(
    kernel: Kernel, flags: int, op: str, checked_op: str, with_values: bool, operands: Tensors
) -> Tensors | None:
    """The gradients from a kernel, if the plan has one. The phase is checked if `checked_op` has a name.
    `with_values` says that the loss uses both the vectors and the values."""
    first = operands[0]
    check = bool(checked_op) and first.is_complex() and not is_capturing(first)
    report = with_values and is_worth_reading(first)
    flags |= kernel.bits["check_phase"] * check | kernel.bits["report_ties"] * report | OMIT_CLEAN_INFO
    results = kernel(flags | kernel.bits["with_values"] * with_values, *operands)
    if results is None:
        return None
    if check and results[-1] is not None and results[-1].any():
        raise phase_error(checked_op)
    if report and results[-2].any():
        WARN_IF_TIED.compute(results[-2], ties.BACKWARD[op])
    return results[: -1 - report]


def first_info(policy: Policy, earlier: Tensor, later: Tensor) -> Tensor:
    """The `info` of a function of a decomposition. Only an _ex form returns it."""
    return torch.where(earlier != 0, earlier, later) if policy[1] == MASKED else later


class Partable(Fallible):
    """When the user's loss may differentiate its vectors, `parted` runs instead (parting.py)."""

    only_launches = True

    def __init__(self, parted: "Partable | None" = None) -> None:
        self._parted = parted or self
        super().__init__()

    def replay_conditions(self, args: tuple[Any, ...]) -> int | None:
        may_be_first_pass = not private.is_forward_grad_enabled() and not torch.is_inference_mode_enabled()
        is_open = may_be_first_pass and self.for_backward(args) is not self
        return None if is_open else super().replay_conditions(args)

    def for_backward(self, args: tuple[Any, ...]) -> "Partable":
        return self if args[-1] & ANY_PHASE else self._parted

    def compute(self, *args: Any) -> Tensors:
        # The loss forms its cotangents from a checkpoint's first results, and the second run receives them.
        if self._parted is not self and not args[-1] & ANY_PHASE and is_in_first_pass():
            return Fallible.compute(self._parted, *args)
        return super().compute(*args)


class Decomposition(Partable):
    """It saves its outputs and, under forward mode, A. Otherwise A may change before the backward pass."""

    name: ClassVar[str]
    position: ClassVar[int] = 0  # of the values among the outputs

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return *outputs[:-1], *(operands if private.in_dual_level() else ())

    def matrix(self, call: Call) -> Tensor | None:
        return call.saved[-1] if len(call.saved) > len(self.output_ranks) else None

    def values_jvp(self, call: Call, dA: Tensor) -> Tensor:
        """The values' part of `jvp`."""
        raise NotImplementedError

    def values_vjp(self, call: Call, g: Tensor) -> Tensor:
        """`vjp` for a cotangent of the values alone."""
        raise NotImplementedError

    def held_pairs(self, call: Call) -> tuple[Tensor, Basis]:
        """The pairs of vectors that `jvp` cannot turn."""
        raise NotImplementedError

    def apart(self, call: Call, x: Tensor) -> Any:
        """x, in a formula that has made this call itself. A second backward pass then brings the cotangents
        of the values and of the vectors to different calls, and neither can infer anything at a tie."""
        L, V = call.saved[self.position], call.saved[1 - self.position]
        return unknown_curvature(x, L, V, self.name, with_zero=self.name == "svd")

    def vjp_of_values(self, call: Call, g: Tensor) -> Tensors:
        """Under forward mode the saved vectors may have tangents of NaN, so it takes others."""
        A = self.matrix(call) if private.in_dual_level() else None
        if A is not None and not holds_ties(call):
            options = (*call.options[:-2], *QUIET)
            call = call._replace(saved=(*self(A, *options)[:-1], A), options=options)
        gA = self.values_vjp(call, self.apart(call, g) if holds_ties(call) else g)
        return (gA if A is None else coupled(gA, A, g, *self.held_pairs(call)),)


class ValuesOnly(Fallible):
    """The values of a decomposition. Its vectors are computed only when a derivative needs them."""

    saved_ranks = (2,)

    def __init__(self, whole: Decomposition) -> None:
        self.whole = whole
        super().__init__()

    def whole_options(self, *options: Any) -> tuple[Any, ...]:
        """The decomposition's arguments between A and the policy, given this primitive's."""
        return ()

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands

    def _whole_call(self, call: Call, policy: Policy) -> Call:
        options = (*self.whole_options(*call.options[:-2]), *policy)
        outputs = self.whole(*call.saved, *options)
        return call._replace(saved=self.whole.save(call.saved, outputs), options=options)

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        whole = self._whole_call(call, QUIET if holds_ties(call) else QUIET_EX)
        return (self.whole.apart(whole, self.whole.values_jvp(whole, dA)),)

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        whole = self._whole_call(call, QUIET)
        cotangents = [g if i == self.whole.position else None for i in range(len(self.whole.output_ranks))]
        fused = self.whole.fused_vjp(whole, *cotangents) if call.unwatched else None
        return fused or self.whole.vjp_of_values(whole, g)

    def values(self, run: Run, A: Tensor, policy: Policy) -> Any:
        return self.with_info(run, A, policy)[0]

    def with_info(self, run: Run, A: Tensor, policy: Policy, *options: Any) -> Tensors:
        """The values and `info`, from the whole decomposition at once if a backward pass is known to need it.
        Forward mode would differentiate its vectors too."""
        policy = policy[0], policy[1] | ANY_PHASE
        if torch.is_grad_enabled() and private.levels_with_grad(A) and not private.in_dual_level():
            outputs = run(self.whole, A, *self.whole_options(*options), *policy)
            return outputs[self.whole.position], outputs[-1]
        return run(self, A, *options, *policy)
