"""The pair for tensors of every layout, and for arrays."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from .pair import Pair
from .types import is_numpy, require_related
from .values import find_mismatch, value_dtype

_COMPRESSED_INDICES = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}

_AS_STORED = (
    "\n\nSparse COO tensors are compared as stored, and an uncoalesced one may repeat or reorder its "
    "indices. Call .coalesce() on both to compare the values that they stand for."
)


class TensorPair(Pair):
    """Tensors, NumPy arrays and other arrays that torch can view: first attributes, then values."""

    @classmethod
    def accepts(cls, actual: Any, expected: Any) -> bool:
        return _is_array(actual) and _is_array(expected)

    def compare(self) -> None:
        require_related(self.actual, self.expected, self.path, allow_subclasses=self.options.allow_subclasses)
        actual, expected = self._as_tensor(self.actual), self._as_tensor(self.expected)
        has_values = not (actual.is_meta or expected.is_meta)
        if not has_values and not self.options.allow_meta:
            self.fail(
                "The values of meta tensors cannot be compared. "
                "Pass allow_meta=True to compare their attributes alone.",
                ValueError,
            )
        self._compare_attributes(actual, expected)
        if has_values:
            self._compare_contents(actual, expected)

    def _as_tensor(self, item: Any) -> Tensor:
        if isinstance(item, Tensor):
            return item.detach() if item.requires_grad else item
        if not is_numpy(item, "ndarray"):
            return from_dlpack(item) if hasattr(item, "__dlpack__") else torch.as_tensor(item)
        if not item.dtype.isnative or any(s < 0 or s % max(item.itemsize, 1) for s in item.strides):
            item = item.astype(item.dtype.newbyteorder("="), order="C")  # No tensor can view such memory.
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message=".*not writable")  # It is only read.
                return torch.from_numpy(item)
        except TypeError:
            self.fail(
                f"Cannot compare NumPy arrays of dtype {item.dtype}: torch has no such dtype.", TypeError
            )

    def _require_same(self, attribute: str, actual: object, expected: object, note: str = "") -> None:
        if actual != expected:
            self.fail(f"Tensors differ in {attribute}: got {actual}, expected {expected}.{note}")

    def _compare_attributes(self, actual: Tensor, expected: Tensor) -> None:
        options = self.options
        self._require_same("is_nested", actual.is_nested, expected.is_nested)
        self._require_same("shape", _shape(actual), _shape(expected))
        self._require_same("is_quantized", actual.is_quantized, expected.is_quantized)
        if actual.is_quantized:
            self._require_same("qscheme()", actual.qscheme(), expected.qscheme())
        if options.check_layout:
            self._require_same("layout", actual.layout, expected.layout)
        if options.check_device:
            self._require_same("device", actual.device, expected.device)
        if options.check_dtype:
            self._require_same("dtype", actual.dtype, expected.dtype)
        if (
            options.check_stride
            and actual.layout == expected.layout == torch.strided
            and not actual.is_nested
        ):
            self._require_same("stride()", _strides(self.actual, actual), _strides(self.expected, expected))
        if actual.is_sparse and expected.is_sparse:
            self._require_same("sparse_dim()", actual.sparse_dim(), expected.sparse_dim())
            if options.check_is_coalesced:
                self._require_same(
                    "is_coalesced()", actual.is_coalesced(), expected.is_coalesced(), _AS_STORED
                )

    def _compare_contents(self, actual: Tensor, expected: Tensor) -> None:
        if actual.is_nested:
            for k, (a, b) in enumerate(zip(actual.unbind(), expected.unbind(), strict=True)):
                self._compare_values(f"Components {k} of the nested tensors", a, b)
        elif actual.layout != expected.layout or actual.is_mkldnn:
            self._compare_values("Tensors", actual.to_dense(), expected.to_dense())
        elif actual.is_sparse:
            self._compare_coo(actual, expected)
        elif actual.layout in _COMPRESSED_INDICES:
            self._compare_compressed(actual, expected)
        else:
            self._compare_values(
                "Dequantized tensors" if actual.is_quantized else "Tensors", actual, expected
            )

    def _compare_coo(self, actual: Tensor, expected: Tensor) -> None:
        # indices() and values() refuse uncoalesced tensors; the underscored forms give what is stored.
        note = "" if actual.is_coalesced() and expected.is_coalesced() else _AS_STORED
        self._require_same("the number of stored entries", actual._nnz(), expected._nnz(), note)
        self._compare_indices("Sparse COO indices", actual._indices(), expected._indices(), note)
        self._compare_values("Sparse COO values", actual._values(), expected._values(), note)

    def _compare_compressed(self, actual: Tensor, expected: Tensor) -> None:
        layout = str(actual.layout).removeprefix("torch.sparse_").upper()
        self._require_same("the number of stored entries", actual._nnz(), expected._nnz())
        self._require_same("the shape of values()", _shape(actual.values()), _shape(expected.values()))
        for name in _COMPRESSED_INDICES[actual.layout]:
            self._compare_indices(
                f"Sparse {layout} {name}", getattr(actual, name)(), getattr(expected, name)()
            )
        self._compare_values(f"Sparse {layout} values", actual.values(), expected.values())

    def _compare_indices(self, subject: str, actual: Tensor, expected: Tensor, note: str = "") -> None:
        self._require_same("the shape of their indices", _shape(actual), _shape(expected))
        if mismatch := find_mismatch(subject, actual, expected, rtol=0.0, atol=0.0, equal_nan=False):
            self.fail(mismatch + note)

    def _compare_values(self, subject: str, actual: Tensor, expected: Tensor, note: str = "") -> None:
        rtol, atol = self.options.tolerances(value_dtype(actual), value_dtype(expected))
        equal_nan = self.options.equal_nan
        if mismatch := find_mismatch(subject, actual, expected, rtol=rtol, atol=atol, equal_nan=equal_nan):
            self.fail(mismatch + note)


def _is_array(item: object) -> bool:
    return (
        isinstance(item, Tensor)
        or is_numpy(item, "ndarray")
        or hasattr(type(item), "__dlpack__")
        or hasattr(type(item), "__cuda_array_interface__")
    )


def _shape(tensor: Tensor) -> tuple[object, ...]:
    return tuple(_shape(part) for part in tensor.unbind()) if tensor.is_nested else tuple(tensor.shape)


def _strides(item: Any, tensor: Tensor) -> tuple[float, ...]:
    """In elements. An array answers for itself, because its tensor may be a copy."""
    if not is_numpy(item, "ndarray"):
        return tensor.stride()
    return tuple(s / item.itemsize if s % item.itemsize else s // item.itemsize for s in item.strides)
