"""Functions whose results depend on strides, which decide whether `reshape` gives a view or a copy."""

import random
import warnings

import pytest
import torch
from torch import nn, vmap

from torch_linalg_ext import fuse, scan, set_fusing

from .oracle import assert_agree, check, definite, randn

LAYOUTS = {
    "contiguous": lambda x: x.clone(),
    "transposed": lambda x: x.mT.contiguous().mT,
    "batch last": lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
    "sliced": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
}


def edited_through(reshaped, made=torch.clone):
    def item(A):
        B = made(A)
        reshaped(B)[1] = 9
        return B

    return item


def edited_behind(A):
    B = 2 * A
    flat = B.flatten()
    B[0, 1] = 9
    return flat


def edits_a_contiguous_argument(A):
    return A.contiguous().mul_(2)


def edits_in_a_loop(A):
    return scan(lambda B, _: (edited_through(torch.ravel)(B) + A.mT, None), A, None, length=2)[0]


def scripted(B):
    B.contiguous()[1] = 9
    B.reshape(-1)[0] = 7
    return B


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # TorchScript is deprecated
    SCRIPT = torch.jit.script(scripted)

DEPENDENT = {
    "reshape": edited_through(lambda B: B.reshape(-1)),
    "ravel": edited_through(torch.ravel),
    "contiguous": edited_through(lambda B: B.contiguous()),
    "to": edited_through(lambda B: B.to(B.dtype, memory_format=torch.contiguous_format)),
    "the other way round": edited_through(lambda B: B.mT.reshape(-1)),
    "column-major": edited_through(torch.flatten, torch.linalg.cholesky),
    "a view of that": lambda A: torch.linalg.inv(A).mT.view(-1),
    "the base": edited_behind,
    "the argument": edits_a_contiguous_argument,
    "a loop": edits_in_a_loop,
    "a script": lambda A: SCRIPT(A.clone()),
    "a branch": lambda A: A + 1 if (2 * A).is_contiguous() else A,
    "a stride": lambda A: A * A.stride(0),
}


@pytest.mark.filterwarnings("ignore:fuse")
@pytest.mark.parametrize("name", DEPENDENT)
def test_it_follows_the_real_strides(name):
    fused, A = fuse(DEPENDENT[name]), definite(4, 3)
    for laid_out in (*LAYOUTS.values(), torch.clone):
        ours, theirs = laid_out(A), laid_out(A)
        assert_agree((fused(ours), ours), (vmap(DEPENDENT[name])(theirs), theirs))


@pytest.mark.parametrize("name", ["reshape", "contiguous", "the base", "a script", "a branch"])
def test_contiguous_items_stay_fused(name):
    check(DEPENDENT[name], randn(4, 3, 3))


def test_a_refusal_names_the_line_and_its_remedy_works():
    A, line = randn(4, 3, 3).mT, edited_behind.__code__.co_firstlineno + 2
    with pytest.raises(RuntimeError, match=rf"{__file__}:{line}: .*strides.*contiguous_format"):
        fuse(edited_behind, strict=True)(A)
    check(lambda A: edited_behind(A.clone(memory_format=torch.contiguous_format)), A)


def test_a_shared_tensor_that_becomes_transposed():
    def item(x, W):
        return edited_through(torch.flatten)(W) * x

    fused, x, W = fuse(item, (0, None)), randn(4), randn(3, 3)
    assert_agree(fused(x, W), vmap(item, (0, None))(x, W))
    with pytest.warns(UserWarning, match="strides"):
        assert_agree(fused(x, W.mT), vmap(item, (0, None))(x, W.mT))


def test_ordinary_edits_need_one_trace_for_all_layouts(counts):
    def item(A):
        flat = torch.linalg.inv(A).reshape(-1)
        flat[0] = 1
        B = (A @ A).contiguous().mul_(2)
        B.view(-1)[::4] += 1
        column = A.sum(0)
        column.reshape(3, 1)[0] = 2
        return flat, B, column

    fused, A = fuse(item, strict=True), definite(4, 3)
    for laid_out in LAYOUTS.values():
        assert_agree(fused(laid_out(A)), vmap(item)(laid_out(A)))
    assert counts.traces == 1


def test_a_layer_in_place_after_flatten_stays_fused():
    model = nn.Sequential(nn.Linear(3, 2), nn.Flatten(0), nn.ReLU(inplace=True)).double()
    check(model, randn(4, 3, 3).mT)


STEPS = """a.clone(); a.mT; a + b; a @ b; W @ a; W.mT * a; a.flip(0); a.contiguous(); torch.zeros_like(a)
a.reshape(9).view(3, 3); torch.linalg.inv(a + 99 * torch.eye(3)); torch.stack([a[0], b[:, 1], a[2]])
a[0] * b[:, :1]; a * b.stride(0); a.clone().mT.flatten().view(3, 3)""".replace("\n", "; ").split("; ")
EDITS = "a[0, 1] = 7", "a.reshape(-1)[1] = 9", "a.view(-1)[2] = 5", "a.contiguous().mul_(2)", "pass", "pass"


def test_random_programs():
    generator, fused_calls = random.Random(0), 0
    for _ in range(60):
        lines = ["def item(a, W):", "b = a = a * 1", "made = [a]"]
        for _ in range(3):
            lines += f"a, b = {generator.choice(STEPS)}, a", generator.choice(EDITS), "made.append(a)"
        exec("\n ".join([*lines, f"return made[{generator.randrange(4)}:]"]), names := {"torch": torch})
        A, W = (generator.choice([torch.clone, *LAYOUTS.values()])(randn(*s, 3, 3)) for s in ((4,), ()))
        try:
            expected = vmap(names["item"], (0, None))(A, W)
        except RuntimeError:  # a view that these strides do not allow
            continue
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert_agree(fuse(names["item"], (0, None))(A, W), expected)
        fused_calls += not caught
    assert fused_calls > 15


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", ["inv", "cholesky", "eigh", "qr", "svd", "lu", "pinv", "matrix_exp"])
def test_linear_algebra_has_torchs_strides_in_eager_mode(name):
    def item(A):
        results = getattr(torch.linalg, name)(A @ A.mT + torch.eye(3))
        for y in results if isinstance(results, tuple) else [results]:
            y.flatten().zero_()
        return [y.abs() for y in results] if isinstance(results, tuple) else results

    A = randn(4, 3, 3)
    with set_fusing(False):
        assert_agree(fuse(item)(A), torch.vmap(item)(A))
