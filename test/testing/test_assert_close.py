"""What assert_close accepts, what it rejects, and what it costs."""

import collections
import dataclasses
import enum
import gc
import inspect
import math
import pickle
import types
import weakref

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from torch_linalg_ext.testing import ErrorMeta, Pair, assert_close

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(beta state|prototype stage|experimental|quantize|invariant checks).*:UserWarning"
)

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Fit:
    weight: object
    note: str = dataclasses.field(default="", compare=False)


@dataclasses.dataclass
class BiasedFit(Fit):
    bias: float = 0.0


def closes(actual, expected, **options):
    try:
        assert_close(actual, expected, **options)
    except AssertionError:
        return False
    return True


def coo(indices, values, size=(4,)):
    return torch.sparse_coo_tensor(indices, values, size, check_invariants=True)


def test_takes_torchs_arguments_with_torchs_defaults():
    ours = inspect.signature(assert_close).parameters
    for name, parameter in inspect.signature(torch.testing.assert_close).parameters.items():
        assert (ours[name].kind, ours[name].default) == (parameter.kind, parameter.default)


@pytest.mark.parametrize(
    ("dtype", "rtol", "atol"),
    [
        (torch.float16, 1e-3, 1e-5),
        (torch.bfloat16, 1.6e-2, 1e-5),
        (torch.float32, 1.3e-6, 1e-5),
        (torch.float64, 1e-7, 1e-7),
        (torch.complex32, 1e-3, 1e-5),
        (torch.complex64, 1.3e-6, 1e-5),
        (torch.complex128, 1e-7, 1e-7),
    ],
    ids=str,
)
def test_default_tolerances(dtype, rtol, atol):
    def tensor(value):
        return torch.tensor([value], dtype=torch.complex128 if dtype.is_complex else torch.float64).to(dtype)

    assert closes(tensor(0.8 * atol), tensor(0))
    assert not closes(tensor(1.2 * atol), tensor(0))
    assert closes(tensor(1024 * (1 - 0.8 * rtol)), tensor(1024))
    assert not closes(tensor(1024 * (1 - 1.5 * rtol)), tensor(1024))


def test_rtol_is_relative_to_expected():
    assert closes(torch.tensor(1.0), torch.tensor(2.0), rtol=0.5, atol=0)
    assert not closes(torch.tensor(2.0), torch.tensor(1.0), rtol=0.5, atol=0)


@pytest.mark.parametrize(
    "tolerances",
    [{"rtol": 0.1}, {"atol": 0.1}, {"rtol": -1, "atol": 0}, {"rtol": 0, "atol": math.nan}],
    ids=str,
)
def test_invalid_tolerances(tolerances):
    with pytest.raises(ValueError, match=r"assert_close: .*[ra]tol"):
        assert_close([], [], **tolerances)


@pytest.mark.parametrize("wrap", [int, np.int64, torch.tensor], ids=["int", "numpy", "tensor"])
def test_large_integers_are_exact(wrap):
    assert not closes(wrap(10**9 + 20), wrap(10**9), rtol=0, atol=1)
    assert not closes(wrap(2**62 + 1), wrap(2**62))
    assert closes(wrap(2**62 + 1), wrap(2**62), rtol=0, atol=1)
    assert not closes(wrap(2**63 - 1), wrap(-(2**63)), rtol=0, atol=1)


def test_integers_beyond_every_dtype():
    assert closes(10**400, 10**400)
    assert not closes(10**400 + 1, 10**400)
    assert not closes(10**400, 1)
    assert closes(10**400 + 1, 10**400, rtol=1e-300, atol=0)
    assert closes(10**400, 0, rtol=0, atol=math.inf)


@pytest.mark.parametrize("wrap", [complex, torch.tensor], ids=["number", "tensor"])
def test_a_complex_number_is_nan_when_either_part_is(wrap):
    real_nan, imag_nan = wrap(complex(math.nan, 0)), wrap(complex(0, math.nan))
    assert closes(real_nan, imag_nan, equal_nan=True, rtol=0, atol=0)
    assert not closes(real_nan, imag_nan)
    assert not closes(wrap(1 + 1j), wrap(complex(1, math.nan)), equal_nan=True)


def test_numbers():
    assert closes(math.inf, math.inf)
    assert not closes(1.0, math.inf)
    assert not closes(complex(1.7e308, 1.7e308), 0j)
    assert closes(np.float32(0.5), 0.5)
    assert closes(enum.IntEnum("Mode", "FAST").FAST, 1)
    assert not closes(1, 1.0)
    assert closes(1, 1.0 + 1e-9j, check_dtype=False)


def test_booleans_and_none():
    assert closes([True, None], [np.True_, None])
    assert not closes(True, False, rtol=2, atol=2)
    assert not closes(None, torch.zeros(1))
    assert not closes([], None)


def test_containers():
    def nested(last):
        return {"a": [1, (2.0, None)], 3: Point(torch.ones(2), Fit({"w": np.array([1.0, last])}))}

    assert closes(nested(1.0), nested(1.0 + 1e-9))
    assert not closes(nested(1.0), nested(1.1))
    assert closes([1, 2], Point(1, 2))
    assert closes(collections.deque([0, 1]), range(2))
    assert closes(types.MappingProxyType({"a": 1, "b": 2}), {"b": 2, "a": 1})


def test_dataclasses():
    assert closes(Fit(1.0, note="one"), Fit(1.0, note="another"))
    assert not closes(BiasedFit(1.0), Fit(1.0))
    with pytest.raises(TypeError, match="allow_subclasses"):
        assert_close(BiasedFit(1.0), Fit(1.0), allow_subclasses=False)


def test_a_default_dict_is_not_filled_in():
    actual = collections.defaultdict(int)
    assert not closes(actual, {"a": 0})
    assert not actual


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ("a", "a"),
        ({1}, {1}),
        (object(), object()),
        (Fit, Fit),
        (True, 1),
        (torch.tensor(1.0), 1.0),
        (torch.ones(1), np.ones(1, np.float32)),
        (torch.ones(1), [1.0]),
        ([1], {0: 1}),
        (Fit(1), dataclasses.make_dataclass("Other", ["weight"])(1)),
        (np.array(["a"]), np.array(["a"])),
        (np.timedelta64(1, "s"), np.timedelta64(1, "ms")),
    ],
    ids=lambda item: type(item).__name__,
)
def test_unsupported_and_unrelated_types(actual, expected):
    with pytest.raises(TypeError, match="Cannot compare"):
        assert_close(actual, expected, msg="must not hide the reason")


def test_tensor_subclasses():
    parameter = torch.nn.Parameter(torch.ones(2))
    assert closes(parameter, torch.ones(2))
    assert not closes(torch.zeros(2), parameter)
    with pytest.raises(TypeError, match="allow_subclasses"):
        assert_close(parameter, torch.ones(2), allow_subclasses=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "array",
    [
        np.arange(6.0)[::-1],
        np.arange(6.0).astype(">f8"),
        np.broadcast_to(np.arange(3.0), (2, 3)),
        np.ones(3, dtype=[("flag", "i1"), ("value", "f8")])["value"],
        np.array(1.0),
    ],
    ids=["reversed", "big_endian", "read_only", "packed_field", "zero_dim"],
)
def test_numpy_arrays_in_any_memory_layout(array):
    plain = np.array(array.tolist())
    assert closes(array, plain)
    assert not closes(array, np.array(plain + 1))
    assert closes(array, array, check_stride=True)


def test_arrays_of_other_libraries():
    class Foreign:
        def __init__(self, values):
            self.array = np.array(values)

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

    assert closes(Foreign([1.0]), Foreign([1.0]))
    assert not closes(Foreign([1.0]), Foreign([2.0]))


def test_strides():
    a = torch.arange(6.0).view(2, 3)
    assert closes(a.mT.contiguous().mT, a)
    assert not closes(a.mT.contiguous().mT, a, check_stride=True)
    assert not closes(np.ones(3)[::-1], np.ones(3), check_stride=True)


def test_shapes_do_not_broadcast():
    assert not closes(torch.ones(1), torch.ones(3))
    assert not closes(torch.ones(0, 2), torch.ones(0, 3))
    assert closes(torch.ones(0, 2), torch.ones(0, 2))


def test_conjugate_and_negative_views():
    z = torch.tensor([1 + 2j, 3 - 4j])
    assert closes(z.conj(), z.conj_physical())
    assert not closes(z.conj(), z)
    assert closes(z.conj().imag, -z.imag)
    assert not closes(z.conj().imag, z.imag)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (torch.float16, torch.float64),
        (torch.float16, torch.bfloat16),
        (torch.bool, torch.uint8),
        (torch.int64, torch.complex64),
        (torch.uint16, torch.int8),
        (torch.uint64, torch.int64),
        (torch.uint32, torch.uint64),
        (torch.uint32, torch.float32),
        (torch.float8_e4m3fn, torch.float8_e5m2),
    ],
    ids=str,
)
def test_different_dtypes(left, right):
    values = torch.tensor([0, 1, 1])
    assert not closes(values.to(left), values.to(right))
    assert closes(values.to(left), values.to(right), check_dtype=False)
    assert not closes(values.flip(0).to(left), values.to(right), check_dtype=False)


def test_different_dtypes_take_the_looser_tolerance_and_do_not_wrap():
    assert closes(torch.tensor(1.0).half(), torch.tensor(1.0005).double(), check_dtype=False)
    assert not closes(torch.tensor([2**64 - 1], dtype=torch.uint64), torch.tensor([-1]), check_dtype=False)


@pytest.mark.parametrize("position", [(0, 0, 0), (1, 150, 7), (2, 300, 256)])
def test_conversion_in_blocks_reaches_every_element(position):
    expected = torch.zeros(3, 301, 257, dtype=torch.float64)
    actual = expected.float()
    actual[position] = 1
    with pytest.raises(AssertionError) as caught:
        assert_close(actual, expected, check_dtype=False)
    assert f"at index {position}" in str(caught.value)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_devices():
    a = torch.arange(4.0)
    assert closes(a.cuda(), a.cuda())
    assert not closes(a.cuda(), a.cuda() + 1)
    assert not closes(a.cuda(), a)
    assert closes(a.cuda(), a, check_device=False)


def test_the_default_device_does_not_matter():
    a = torch.arange(4.0)
    with torch.device("meta"):
        assert closes([a, 1.0], [a, 1.0])
        assert not closes(a, a + 1)


def test_meta_tensors():
    meta = torch.empty(2, 3, device="meta")
    for other in (meta, torch.empty(2, 3)):
        with pytest.raises(ValueError, match="cannot be compared"):
            assert_close(other, meta)
    assert closes(meta, meta.clone(), allow_meta=True)
    assert not closes(meta, meta.mT, allow_meta=True)
    assert not closes(meta, meta.double(), allow_meta=True)
    assert not closes(meta, torch.empty(2, 3), allow_meta=True)
    assert closes(meta, torch.empty(2, 3), allow_meta=True, check_device=False)
    assert not closes(torch.zeros(1), torch.ones(1), allow_meta=True)


def test_coo_is_compared_as_stored():
    repeated = coo([[2, 0, 2]], [1.0, 2.0, 3.0])
    assert closes(repeated, repeated.clone())
    assert not closes(repeated, repeated.coalesce())
    assert not closes(repeated, repeated.coalesce(), check_is_coalesced=False)
    assert not closes(repeated, coo([[0, 2, 2]], [2.0, 1.0, 3.0]))
    assert not closes(repeated, coo([[2, 0, 2]], [3.0, 2.0, 1.0]))
    assert not repeated.is_coalesced()


def test_coo_flag_sparse_dim_and_indices():
    ordered = coo([[0, 2]], [1.0, 2.0])
    assert not closes(ordered, ordered.coalesce())
    assert closes(ordered, ordered.coalesce(), check_is_coalesced=False)
    assert not closes(torch.ones(2, 2).to_sparse(1), torch.ones(2, 2).to_sparse(2))
    assert not closes(ordered, coo([[0, 3]], [1.0, 2.0]), rtol=10, atol=10)


SPARSE_FORMS = {
    "coo": lambda a: a.to_sparse(),
    "csr": lambda a: a.to_sparse_csr(),
    "csc": lambda a: a.to_sparse_csc(),
    "bsr": lambda a: a.to_sparse_bsr((2, 2)),
    "bsc": lambda a: a.to_sparse_bsc((2, 2)),
}


@pytest.mark.parametrize("sparse", SPARSE_FORMS.values(), ids=SPARSE_FORMS)
def test_sparse_layouts(sparse):
    a = torch.eye(4)
    assert closes(sparse(a * (1 + 1e-6)), sparse(a))
    assert closes(sparse(0 * a), sparse(0 * a))
    assert not closes(sparse(2 * a), sparse(a))
    assert not closes(sparse(a.roll(2, 0)), sparse(a), rtol=10, atol=10)
    assert not closes(sparse(a + 1), sparse(a))
    assert not closes(sparse(a), a)
    assert closes(sparse(a), a, check_layout=False)
    assert not closes(sparse(a), 2 * a, check_layout=False)
    assert closes(sparse(a.double()), sparse(a), check_dtype=False, check_stride=True)


def test_compressed_index_dtypes_and_block_sizes():
    a = torch.eye(4).to_sparse_csr()
    narrow = torch.sparse_csr_tensor(a.crow_indices().int(), a.col_indices().int(), a.values(), a.shape)
    assert closes(narrow, a)
    assert not closes(torch.ones(4, 4).to_sparse_bsr((2, 4)), torch.ones(4, 4).to_sparse_bsr((4, 2)))


def test_quantized_tensors():
    a = torch.arange(100_000.0).remainder(8).view(2, -1)

    def per_tensor(values, scale=0.5):
        return torch.quantize_per_tensor(values, scale, 0, torch.qint8)

    def per_channel(values):
        return torch.quantize_per_channel(
            values, torch.tensor([0.5, 0.25]), torch.tensor([0, 1]), 0, torch.qint8
        )

    assert closes(per_tensor(a), per_tensor(a, scale=0.25))
    assert not closes(per_tensor(a), per_tensor(a + 1))
    assert closes(per_channel(a), per_channel(a))
    assert not closes(per_channel(a), per_channel(a + 1))
    assert not closes(per_channel(a), per_tensor(a))
    assert not closes(per_tensor(a), a, check_dtype=False)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors(layout):
    def nested(*parts):
        return torch.nested.nested_tensor([torch.tensor(part) for part in parts], layout=layout)

    assert closes(nested([1.0], [2.0, 3.0]), nested([1.0], [2.0, 3.0]))
    assert not closes(nested([1.0], [2.0, 3.0]), nested([1.0], [2.0, 4.0]))
    assert not closes(nested([1.0], [2.0, 3.0]), nested([1.0, 2.0], [3.0]))


class CaselessPair(Pair):
    @classmethod
    def accepts(cls, actual, expected):
        return isinstance(actual, str) and isinstance(expected, str)

    def compare(self):
        if self.actual.lower() != self.expected.lower():
            self.fail("Words differ.")


def test_pair_types_add_to_the_built_in_kinds():
    assert closes(["A", 1.0], ["a", 1.0], pair_types=[CaselessPair])
    assert not closes(["A", 1.0], ["b", 1.0], pair_types=[CaselessPair])
    assert not closes(["A", 1.0], ["a", 2.0], pair_types=[CaselessPair])


def test_pair_types_come_first_and_see_the_path_and_options():
    seen = []

    class PointPair(Pair):
        @classmethod
        def accepts(cls, actual, expected):
            return isinstance(expected, Point)

        def compare(self):
            seen.append((self.path, self.options.equal_nan, self.options.tolerances(torch.float64)))

    assert_close({"k": [Fit(Point(1, 2))]}, {"k": [Fit(Point(3, 4))]}, pair_types=[PointPair], equal_nan=True)
    assert seen == [(("k", 0, "weight"), True, (1e-7, 1e-7))]


def test_an_error_meta_chooses_the_exception_and_gains_the_path():
    class RefusingPair(CaselessPair):
        def compare(self):
            raise ErrorMeta(NotImplementedError, "Not today.")

    with pytest.raises(NotImplementedError, match=r"Not today.\n\nItem: \[1\]"):
        assert_close([1, "a"], [1, "a"], pair_types=[RefusingPair])


def test_error_meta_survives_pickling():
    meta = pickle.loads(pickle.dumps(ErrorMeta(ValueError, "Wrong.", ("a", 0))))
    assert (meta.type, meta.msg, meta.path) == (ValueError, "Wrong.", ("a", 0))


@pytest.mark.parametrize("method", ["accepts", "__init__", "compare"])
def test_an_unexpected_exception_is_chained(method):
    cause = KeyError("lost")

    def broken(first, *args, **kwargs):
        if not isinstance(first, list):  # accepts is asked about the enclosing lists too.
            raise cause

    with pytest.raises(RuntimeError, match=r"(?s)item \[0\].*actual='a'.*expected='b'") as caught:
        assert_close(["a"], ["b"], pair_types=[type("BrokenPair", (CaselessPair,), {method: broken})])
    assert caught.value.__cause__ is cause


@pytest.mark.parametrize(
    "options", [{"pair_types": CaselessPair}, {"pair_types": [str]}, {"msg": 3}], ids=str
)
def test_invalid_pair_types_and_msg(options):
    with pytest.raises(TypeError, match=f"assert_close: {next(iter(options))} must be"):
        assert_close(1, 1, **options)


def test_a_failure_leaves_no_cycle_that_holds_the_tensors():
    tensor = torch.zeros(3)
    reference = weakref.ref(tensor)
    gc.disable()
    try:
        assert not closes(tensor, torch.ones(3))
        del tensor
        assert reference() is None
    finally:
        gc.enable()


ELEMENTS = 2**21
LARGE_INPUTS = {
    "contiguous": lambda a: (a, a.clone()),
    "transposed": lambda a: (a.mT, a.mT.contiguous()),
    "expanded": lambda a: (a[:1].expand_as(a), a),
    "conjugate": lambda a: (a.cfloat().conj(), a.cfloat()),
    "requires_grad": lambda a: (a.clone().requires_grad_(), a),
    "numpy": lambda a: (a.numpy(), a.numpy().copy()),
    "promoted": lambda a: (a.half(), a),
    "quantized": lambda a: (torch.quantize_per_tensor(a, 1.0, 0, torch.qint8),) * 2,
    "coo": lambda a: (a.to_sparse(),) * 2,
    "csr": lambda a: (a.to_sparse_csr(),) * 2,
}


@pytest.mark.parametrize("make", LARGE_INPUTS.values(), ids=LARGE_INPUTS)
def test_passing_allocates_nothing_of_the_inputs_size(make):
    actual, expected = make(torch.ones(ELEMENTS).view(1024, -1))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        assert_close(actual, expected, check_dtype=False)
        torch.empty(1)  # Shows that the profiler sees allocations.
    assert 0 < max(event.self_cpu_memory_usage for event in trace.events()) < ELEMENTS // 2
