"""Primitives whose matrices can fail, each on its own."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from .autograd import Call
from .inspection import is_capturing, is_free_to_read
from .kernel import OMIT_CLEAN_INFO, Tensors
from .primitive import UNLESS_FAILED, Primitive
from .private import is_subclass_like
from .shapes import per_matrix

INFO_NON_FINITE, INFO_OUTSIDE_DOMAIN = 1 << 30, 1 << 29  # as in csrc/core/kernel.h

# A fallible primitive's last two arguments are `caller`, the name under which it raises (none if
# empty), and one of these modes.
PLAIN = 0
MASKED = 1  # an _ex form: a failed matrix has zero derivatives, and the phase is not checked
ANY_PHASE = 2  # the user does not see the vectors, so the phase is not checked; it may be added to MASKED
Policy = tuple[str, int]
QUIET = ("", ANY_PHASE)  # for derivative formulas
QUIET_EX = ("", MASKED | ANY_PHASE)


def first_failure(caller: str, failed: Tensor) -> tuple[str, tuple[int, ...]]:
    """The start of an error message about the first matrix that `failed` marks, and that matrix's index."""
    index = tuple(failed.nonzero()[0].tolist())
    element = f" (Batch element {index[0] if len(index) == 1 else index}):" if index else ""
    return f"{caller}:{element}", index


class Fallible(Primitive):
    """Its last output is `info`, and a failed matrix's other outputs are NaN.

    `by_aten`, or a `planned` that stands in for a kernel, gets the arguments before `caller`.
    """

    output_ranks: tuple[int, ...]  # of the outputs before `info`; a kernel's signature gives them
    saved_ranks: ClassVar[tuple[int, ...]]  # of the tensors that `save` returns
    # If not, a plain form returns NaN for a non-finite matrix, as loss scaling expects.
    raises_on_non_finite: ClassVar[bool] = True
    # checked(outputs, arguments, whether it may wait for a GPU) adds the failures that take more work to
    # find. Derivative formulas, whose matrices have passed, are spared it.
    checked: Any = None
    only_launches = True

    def __init__(self) -> None:
        super().__init__()
        if self.kernel:
            self.output_ranks = tuple(len(y.dims) for y in self.kernel.outputs(0))

    def cause(self, code: int) -> str:
        return "the algorithm did not converge"

    def explain(self, code: int, A: Tensor) -> str:
        """`cause`, for codes whose meaning depends on the size of the first operand."""
        return self.cause(code)

    def compute(self, *args: Any) -> Tensors:
        caller, mode = args[-2:]
        outputs = self.planned(0 if mode & MASKED else OMIT_CLEAN_INFO, args[:-2])
        if self.checked and (caller, mode) != QUIET:
            outputs = self.checked(outputs, args[:-2], bool(caller) and not is_capturing(args[0]))
        if caller and outputs[-1] is not None:
            self._raise_for(outputs[-1], args[0], caller, mode)
        return outputs

    def replay_conditions(self, args: tuple[Any, ...]) -> int | None:
        if not self.only_launches:
            return None
        return 0 if args[-1] & MASKED and not args[-2] else UNLESS_FAILED

    def _raise_for(self, info: Tensor, A: Tensor, caller: str, mode: int) -> None:
        if is_capturing(info) or not (info.any() if info.ndim else info):
            return
        failed = info if self.raises_on_non_finite or mode & MASKED else info % INFO_NON_FINITE
        if failed.any():
            prefix, index = first_failure(caller, failed)
            code = int(info[index])
            non_finite = "the input matrix has non-finite values (NaN or infinity)"
            raise torch.linalg.LinAlgError(
                f"{prefix} {non_finite if code == INFO_NON_FINITE else self.explain(code, A)}"
            )

    def remember(self, operands: Tensors, options: tuple[Any, ...], outputs: Tensors) -> Tensors:
        saved = self.save(operands, outputs)
        # A copy of `info`, which torch lets a program edit, and edits itself in `cond`.
        return (*saved, outputs[-1].clone()) if options[-1] & MASKED else saved

    def pull_back(self, call: Call, cotangents: Tensors) -> Tensors:
        if call.unwatched and not call.options[-1] & MASKED:
            return super().pull_back(call, cotangents[:-1])
        # Decided here, because the wrappers of a finished torch.func.vjp vanish at the first op.
        if call.options[-1] == PLAIN and not call.unwatched and any(map(is_subclass_like, call.saved)):
            call = call._replace(options=(*call.options[:-1], ANY_PHASE))
        return self._masked(super().pull_back, call, cotangents[:-1], self.output_ranks, self.ranks)

    def push_forward(self, call: Call, tangents: Tensors) -> Tensors:
        return self._masked(super().push_forward, call, tangents, self.ranks, self.output_ranks)

    def _masked(
        self, formula: Any, call: Call, given: Tensors, given_ranks: tuple[int, ...], ranks: tuple[int, ...]
    ) -> Tensors:
        if not call.options[-1] & MASKED:
            return tuple(formula(call, given))
        *saved, info = call.saved
        if is_free_to_read(info) and not info.any():
            return tuple(formula(call._replace(saved=tuple(saved)), given))
        failed = info != 0

        def cleared(values: Any, ranks: tuple[int, ...]) -> Tensors:
            pairs = zip(values, ranks, strict=False)
            return tuple(x if x is None else torch.where(per_matrix(failed, rank), 0, x) for x, rank in pairs)

        # Clearing what goes in as well keeps NaN out of the derivatives of this derivative.
        call = call._replace(saved=cleared(saved, self.saved_ranks))
        return cleared(formula(call, cleared(given, given_ranks)), ranks)
