"""Inside a fused function, torch's linear algebra takes its route to our ops, whatever the batch size."""

import contextlib
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .._dispatch.routes import Declined
from .._routing.functions import FUNCTIONS, bind

# A program has its own products and comparisons.
_ROUTED = {f: x for f, x in FUNCTIONS.items() if not (x[0].route.is_product or x[0].route.compares)}


class WithOurOps(TorchFunctionMode):
    has_torchs_strides = False  # which a program has no use for

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _ROUTED:
            found = bind(function, args, kwargs)
            if found and isinstance(found[1][0], Tensor) and kwargs.get("out") is None:
                overload, values = found
                if is_dynamo_compiling():
                    return overload.returned(overload.traced(values))
                with contextlib.suppress(Declined):
                    result = overload.route.per_item(values)
                    if self.has_torchs_strides:
                        result = overload.route.laid_out(
                            result, values, [x for x in values if isinstance(x, Tensor)]
                        )
                    return overload.returned(result)
        return function(*args, **kwargs)
