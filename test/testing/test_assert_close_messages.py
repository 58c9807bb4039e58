"""The text of assert_close's failures. EXPECTTEST_ACCEPT=1 rewrites it."""

# ruff: noqa: E501

import collections
import dataclasses
import math

import pytest
import torch
from expecttest import assert_expected_inline

from torch_linalg_ext.testing import Pair, assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|quantize|invariant checks).*:UserWarning")


def failure(actual, expected, **options):
    with pytest.raises((AssertionError, TypeError, ValueError, RuntimeError)) as caught:
        assert_close(actual, expected, **options)
    return f"{caught.type.__name__}: {caught.value}"


def coo(indices, values):
    return torch.sparse_coo_tensor([indices], values, (4,), check_invariants=True)


def test_values():
    actual = torch.tensor([[1.0, 2.5, 3.0], [104.0, 5.0, 6.0]])
    expected = torch.tensor([[1.0, 2.0, 3.0], [100.0, 5.0, 6.0]])
    assert_expected_inline(
        failure(actual, expected),
        """\
AssertionError: Tensors are not close.

Mismatches: 2 of 6 (33.3%)
Greatest absolute difference: 4 at index (1, 0), got 104.0, expected 100.0 (atol is 1e-05)
Greatest relative difference: 0.25 at index (0, 1), got 2.5, expected 2.0 (rtol is 1.3e-06)""",
    )


def test_only_mismatches_are_ranked():
    actual, expected = torch.tensor([1001.0, 1.5]), torch.tensor([1000.0, 1.0])
    assert_expected_inline(
        failure(actual, expected, rtol=0.01, atol=0),
        """\
AssertionError: Tensors are not close.

Mismatches: 1 of 2 (50%)
Greatest absolute difference: 0.5 at index (1,), got 1.5, expected 1.0 (atol is 0)
Greatest relative difference: 0.5 at index (1,), got 1.5, expected 1.0 (rtol is 0.01)""",
    )


def test_nan_and_zero():
    assert_expected_inline(
        failure(torch.tensor([9.0, math.nan]), torch.tensor([1.0, 1.0])),
        """\
AssertionError: Tensors are not close.

Mismatches: 2 of 2 (100%)
Greatest absolute difference: nan at index (1,), got nan, expected 1.0 (atol is 1e-05)
Greatest relative difference: nan at index (1,), got nan, expected 1.0 (rtol is 1.3e-06)""",
    )
    assert_expected_inline(
        failure(torch.tensor(1j), torch.tensor(0j)),
        """\
AssertionError: Tensors are not close.

Mismatches: 1 of 1 (100%)
Greatest absolute difference: 1 at index (), got 1j, expected 0j (atol is 1e-05)
Greatest relative difference: inf at index (), got 1j, expected 0j (rtol is 1.3e-06)""",
    )


def test_integers():
    unsigned = torch.tensor([2**64 - 1, 2**63], dtype=torch.uint64)
    assert_expected_inline(
        failure(torch.tensor([2**62 + 1, 2**62 + 3]), torch.tensor([2**62, 2**62])),
        """\
AssertionError: Tensors are not equal.

Mismatches: 2 of 2 (100%)
Greatest absolute difference: 3 at index (1,), got 4611686018427387907, expected 4611686018427387904 (atol is 0)
Greatest relative difference: 6.50521e-19 at index (1,), got 4611686018427387907, expected 4611686018427387904 (rtol is 0)""",
    )
    assert_expected_inline(
        failure(torch.tensor([2**63 - 1]), torch.tensor([-(2**63)])),
        """\
AssertionError: Tensors are not equal.

Mismatches: 1 of 1 (100%)
Greatest absolute difference: 18446744073709551615 at index (0,), got 9223372036854775807, expected -9223372036854775808 (atol is 0)
Greatest relative difference: 2 at index (0,), got 9223372036854775807, expected -9223372036854775808 (rtol is 0)""",
    )
    assert_expected_inline(
        failure(unsigned, torch.tensor([1, 2**63 - 1], dtype=torch.uint64)),
        """\
AssertionError: Tensors are not equal.

Mismatches: 2 of 2 (100%)
Greatest absolute difference: 18446744073709551614 at index (0,), got 18446744073709551615, expected 1 (atol is 0)
Greatest relative difference: 1.84467e+19 at index (0,), got 18446744073709551615, expected 1 (rtol is 0)""",
    )
    assert_expected_inline(
        failure(torch.tensor([True, False]), torch.tensor([True, True])),
        """\
AssertionError: Tensors are not equal.

Mismatches: 1 of 2 (50%)
Greatest absolute difference: 1 at index (1,), got False, expected True (atol is 0)
Greatest relative difference: 1 at index (1,), got False, expected True (rtol is 0)""",
    )


def test_scalars():
    assert_expected_inline(
        failure(1.5, 1.0),
        """\
AssertionError: Numbers are not close: got 1.5, expected 1.0.

Absolute difference: 0.5 (atol is 1e-07)
Relative difference: 0.5 (rtol is 1e-07)""",
    )
    assert_expected_inline(
        failure(3, 0),
        """\
AssertionError: Numbers are not equal: got 3, expected 0.

Absolute difference: 3 (atol is 0)
Relative difference: inf (rtol is 0)""",
    )
    assert_expected_inline(
        failure(1, 1.0), """AssertionError: Numbers differ in type: got int, expected float."""
    )
    assert_expected_inline(
        failure(True, False), """AssertionError: Booleans differ: got True, expected False."""
    )
    assert_expected_inline(failure(None, 1), """AssertionError: Expected int, got None.""")
    assert_expected_inline(failure(1, None), """AssertionError: Expected None, got int.""")


def test_path():
    Fit = dataclasses.make_dataclass("Fit", ["layers"])
    Layer = collections.namedtuple("Layer", "weight bias")
    ones = torch.ones(1, 1)
    assert_expected_inline(
        failure({"fit": Fit([Layer(1, True)])}, {"fit": Fit([Layer(1, False)])}),
        """\
AssertionError: Booleans differ: got True, expected False.

Item: ['fit'].layers[0].bias""",
    )
    assert_expected_inline(
        failure(ones.max(0), (ones[0], torch.zeros(2))),
        """\
AssertionError: Tensors differ in shape: got (1,), expected (2,).

Item: .indices""",
    )


def test_structure():
    assert_expected_inline(
        failure([[1, 2]], [[1]]),
        """\
AssertionError: Sequences differ in length: got 2, expected 1.

Item: [0]""",
    )
    assert_expected_inline(
        failure({"a": 1, 2: 1}, {"a": 1, "b": 1}),
        """\
AssertionError: Mappings differ in their keys.

Missing: ['b']
Unexpected: [2]""",
    )


def test_attributes():
    a = torch.ones(2, 2)
    assert_expected_inline(
        failure(a, a[0]), """AssertionError: Tensors differ in shape: got (2, 2), expected (2,)."""
    )
    assert_expected_inline(
        failure(a, a.double()),
        """AssertionError: Tensors differ in dtype: got torch.float32, expected torch.float64.""",
    )
    assert_expected_inline(
        failure(a, a.to_sparse()),
        """AssertionError: Tensors differ in layout: got torch.strided, expected torch.sparse_coo.""",
    )
    assert_expected_inline(
        failure(a, a.mT, check_stride=True),
        """AssertionError: Tensors differ in stride(): got (2, 1), expected (1, 2).""",
    )
    assert_expected_inline(
        failure(a, a.to("meta"), allow_meta=True),
        """AssertionError: Tensors differ in device: got cpu, expected meta.""",
    )


def test_sparse_coo():
    repeated = coo([2, 0, 2], [1.0, 2.0, 3.0])
    assert_expected_inline(
        failure(repeated, repeated.coalesce()),
        """\
AssertionError: Tensors differ in is_coalesced(): got False, expected True.

Sparse COO tensors are compared as stored, and an uncoalesced one may repeat or reorder its indices. Call .coalesce() on both to compare the values that they stand for.""",
    )
    assert_expected_inline(
        failure(repeated, repeated.coalesce(), check_is_coalesced=False),
        """\
AssertionError: Tensors differ in the number of stored entries: got 3, expected 2.

Sparse COO tensors are compared as stored, and an uncoalesced one may repeat or reorder its indices. Call .coalesce() on both to compare the values that they stand for.""",
    )
    assert_expected_inline(
        failure(coo([1], [1.0]).coalesce(), coo([2], [1.0]).coalesce()),
        """\
AssertionError: Sparse COO indices are not equal.

Mismatches: 1 of 1 (100%)
Greatest absolute difference: 1 at index (0, 0), got 1, expected 2 (atol is 0)
Greatest relative difference: 0.5 at index (0, 0), got 1, expected 2 (rtol is 0)""",
    )
    assert_expected_inline(
        failure(torch.ones(2, 2).to_sparse(1), torch.ones(2, 2).to_sparse(2)),
        """AssertionError: Tensors differ in sparse_dim(): got 1, expected 2.""",
    )


def test_compressed_and_quantized():
    a = torch.eye(2)
    quantized = [torch.quantize_per_tensor(x, 0.5, 0, torch.qint8) for x in (a, 2 * a)]
    assert_expected_inline(
        failure(a.to_sparse_csc(), (2 * a).to_sparse_csc()),
        """\
AssertionError: Sparse CSC values are not close.

Mismatches: 2 of 2 (100%)
Greatest absolute difference: 1 at index (0,), got 1.0, expected 2.0 (atol is 1e-05)
Greatest relative difference: 0.5 at index (0,), got 1.0, expected 2.0 (rtol is 1.3e-06)""",
    )
    assert_expected_inline(
        failure(*quantized),
        """\
AssertionError: Dequantized tensors are not close.

Mismatches: 2 of 4 (50%)
Greatest absolute difference: 1 at index (0, 0), got 1.0, expected 2.0 (atol is 1e-05)
Greatest relative difference: 0.5 at index (0, 0), got 1.0, expected 2.0 (rtol is 1.3e-06)""",
    )


def test_inputs_that_cannot_be_compared():
    meta = torch.empty(1, device="meta")
    assert_expected_inline(
        failure([meta], [meta]),
        """\
ValueError: The values of meta tensors cannot be compared. Pass allow_meta=True to compare their attributes alone.

Item: [0]""",
    )
    assert_expected_inline(
        failure({"name": "a"}, {"name": "a"}),
        """\
TypeError: Cannot compare str with str: the types are unsupported or unrelated. To compare a new kind of item, pass a subclass of Pair in pair_types.

Item: ['name']""",
    )
    assert_expected_inline(
        failure(torch.ones(1), torch.ones(1).numpy()),
        """TypeError: Cannot compare torch.Tensor with numpy.ndarray: the types are unrelated.""",
    )
    assert_expected_inline(
        failure(1, 1, rtol=0.1),
        """ValueError: assert_close: give both rtol and atol or neither, got rtol=0.1 and atol=None""",
    )


def test_msg():
    assert_expected_inline(failure([1], [2], msg="Mine."), """AssertionError: Mine.""")
    assert_expected_inline(
        failure([1], [], msg=lambda generated: f"Before. {generated} After."),
        """AssertionError: Before. Sequences differ in length: got 1, expected 0. After.""",
    )


def test_unexpected_exception():
    class BrokenPair(Pair):
        @classmethod
        def accepts(cls, actual, expected):
            return isinstance(actual, str)

        def compare(self):
            raise OSError("out of luck")

    assert_expected_inline(
        failure(["a"], ["b"], pair_types=[BrokenPair]),
        """\
RuntimeError: assert_close: the comparison of item [0] raised OSError: out of luck

BrokenPair(
    actual='a',
    expected='b',
)""",
    )
