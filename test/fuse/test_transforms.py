"""A fused function under autograd, torch.func, torch.compile and torch.export, and its failures."""

import io
import json
import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp

from torch_linalg_ext import fuse, linalg

from .oracle import assert_agree, definite, gradients, randn


def item(A, x, shared):
    y = linalg.solve(A + shared @ shared.mH, x)
    return y * linalg.det(A), (y.abs() > 0.3).sum(), (shared @ y).sum().sin()


FUSED, MAPPED = fuse(item, (0, 0, None), strict=True), torch.vmap(item, (0, 0, None))


def operands(dtype=torch.float64, count=3):
    return definite(count, 2, dtype=dtype), randn(count, 2, dtype=dtype), randn(2, 2, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_against_finite_differences(dtype):
    inputs = [x.requires_grad_() for x in operands(dtype)]
    options = {"fast_mode": True, "check_undefined_grad": False}
    assert torch.autograd.gradcheck(FUSED, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(FUSED, inputs, check_fwd_over_rev=dtype == torch.float64, **options)


def loss_of(function):
    return lambda *args: function(*args)[0].square().sum() + function(*args)[2].sum()


TRANSFORMS = {
    "grad": lambda f: grad(loss_of(f), (0, 1, 2)),
    "jacrev": lambda f: jacrev(lambda *args: f(*args)[0], (1, 2)),
    "jacfwd": lambda f: jacfwd(lambda *args: f(*args)[0], (0, 2)),
    "hessian": lambda f: hessian(loss_of(f), 2),
    "jacfwd twice": lambda f: jacfwd(jacfwd(loss_of(f), 2), 2),
    "grad of jvp": lambda f: grad(lambda *args: jvp(loss_of(f), args, args)[1], 2),
    "vmap": lambda f: lambda A, x, shared: torch.vmap(f, (None, 1, 0))(A, A.mT, A[:2]),
    "vmap of grad": lambda f: (
        lambda A, x, shared: torch.vmap(grad(loss_of(f), 2), (None, 1, None))(A, A, shared)
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(name):
    inputs = operands()
    assert_agree(TRANSFORMS[name](FUSED)(*inputs), TRANSFORMS[name](MAPPED)(*inputs))


def test_a_closure_over_a_transformed_tensor():
    x, W = randn(5, 3), randn(4, 3, 3)

    def losses(transform):
        return torch.vmap(grad(lambda W: transform(lambda x: (W @ x).sin())(x).sum()))(W)

    assert_agree(losses(lambda fn: fuse(fn, strict=True)), losses(torch.vmap))


def test_the_first_call_inside_forward_mode():
    x, tangent = randn(4, 3), randn(4, 3)
    with forward_ad.dual_level():
        y = fuse(lambda x: jacfwd(torch.sin)(x).sum(0), strict=True)(forward_ad.make_dual(x, tangent))
        assert_agree(tuple(forward_ad.unpack_dual(y)), (x.cos(), -x.sin() * tangent))


def test_only_the_inputs_are_saved():
    inputs, saved = [x.requires_grad_() for x in operands()], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = FUSED(*inputs)[0]
    y.mul_(2)
    assert_agree(gradients(y, inputs), gradients(2 * MAPPED(*inputs)[0], inputs))
    assert_agree(saved, inputs, ulps=0)


class Filter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.noise = torch.nn.Parameter(randn(2, 2))
        self.step = fuse(self.item, (0, 0, None), strict=True)

    def item(self, A, x, scale):
        return {"x": item(A, x, self.noise)[0] * scale}

    def forward(self, A, x):
        return self.step(A, x, 2.0)["x"] + 1

    def expected(self, A, x):
        return 2 * MAPPED(A, x, self.noise)[0] + 1


def test_compile():
    model, shift = Filter(), randn(2)
    shifted = fuse(lambda x: x.cos() + shift, strict=True)
    compiled = torch.compile(
        lambda A, x: shifted(model(A, x)), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for count in (5, 9):
        A, x, _ = operands(count=count)
        shift, inputs = randn(2), [x.requires_grad_(), model.noise]
        with torch.compiler.set_stance("fail_on_recompile" if count == 9 else "default"):
            actual, expected = compiled(A, x), model.expected(A, x).cos() + shift
        assert_agree((actual, gradients(actual, inputs)), (expected, gradients(expected, inputs)))


def test_compile_what_is_not_fused():
    outside, A = fuse(lambda A: torch.linalg.det(A).i0()), definite(4, 2)
    compiled = torch.compile(lambda A: outside(fuse(torch.inverse)(A)), fullgraph=True, backend="eager")
    with pytest.warns(UserWarning, match="i0"):
        assert_agree(compiled(A), A.inverse().det().i0())


def test_export_with_a_dynamic_batch():
    model, batch, file = Filter(), torch.export.Dim("batch"), io.BytesIO()
    exported = torch.export.export(model, operands()[:2], dynamic_shapes=({0: batch}, {0: batch}))
    torch.export.save(exported, file)
    loaded = torch.export.load(file).module()
    A, x, _ = operands(count=40)
    actual, expected = loaded(A, x), model.expected(A, x)
    assert_agree((actual, gradients(actual, [loaded.noise])), (expected, gradients(expected, [model.noise])))


# As format 1 wrote it. Exported models hold such texts, so this must run for ever.
STORED = {
    "version": 1,
    "name": "stored",
    "strict": True,
    "graph": {
        "inputs": [[[2, 2], {"torch": "float64"}]],
        "nodes": [
            ["torch_linalg_ext._linalg_inv.default", [{"value": 0}, "linalg.inv", 0], {}, True, 2],
            ["tensor", [[1.0, 2.0], [2], {"torch": "float64"}], {}, True, 1],
            ["aten.add.Tensor", [{"value": 1}, {"value": 3}], {"alpha": 2}, True, 1],
        ],
        "outputs": [[4, [2, 2], {"torch": "float64"}]],
    },
    "derivatives": [],
}


def run_stored(text, *tensors):
    return torch.ops.torch_linalg_ext._fused(list(tensors), text, [])[0]


def test_a_stored_program_runs():
    A = definite(2, 3, 2).requires_grad_()
    actual, expected = run_stored(json.dumps(STORED), A), torch.linalg.inv(A) + torch.tensor([2, 4])
    assert_agree((actual, gradients(actual, [A])), (expected, gradients(expected, [A])))
    checks = ("test_schema", "test_faketensor", "test_autograd_registration")
    torch.library.opcheck(torch.ops.torch_linalg_ext._fused, ([A], json.dumps(STORED), []), test_utils=checks)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "has format 3"),
        ('{"value": 3}', '{"value": 4}', "not valid"),
        ("aten.add.Tensor", "aten.no_such_op.default", "not valid"),
        ("[[4, [2, 2]", "[[9, [2, 2]", "not valid"),
        ("[[4, [2, 2]", "[[4, [2, 3]", "shapes and dtypes"),
        ('"derivatives": []', '"derivatives": [["vjp", [3], [0]]]', "not valid"),
        ('"derivatives": []}', "", "not valid"),
        ("[[[2, 2]", "[[[3, 3]", "must hold items of shape"),
    ],
)
def test_a_damaged_program_is_refused(old, new, message):
    with pytest.raises(RuntimeError, match=message):
        run_stored(json.dumps(STORED).replace(old, new), definite(3, 2))


def test_a_plain_form_raises_and_names_the_item(backend):
    A = definite(40, 3).to(backend.device)
    A[37] = A[29] = 0
    with pytest.raises(torch.linalg.LinAlgError, match=r"linalg.inv: \(Batch element 29\).*singular"):
        fuse(lambda A: (torch.linalg.inv(A), A + 1)[1], strict=True)(A)
    with pytest.raises(torch.linalg.LinAlgError, match=r"matrix_logh: \(Batch element \(1, 9\)\).*definite"):
        torch.vmap(fuse(linalg.matrix_logh, strict=True))(A.view(2, 20, 3, 3))


def test_an_ex_form_fails_alone(backend):
    def masked(A, shift):
        L, info = linalg.cholesky_ex(A + shift)
        return torch.where(info == 0, L, 0), L.detach(), info

    A, shift = definite(5, 3).to(backend.device), definite(3).to(backend.device).requires_grad_()
    A[1], A[3, 2, 0] = -9 * A[1], torch.nan
    actual, expected = (transform(masked, (0, None))(A, shift) for transform in (fuse, torch.vmap))
    assert actual[2].tolist() == [0, 1, 0, linalg.INFO_NON_FINITE, 0]
    assert_agree(actual, expected)
    assert_agree(gradients(actual[0], [shift]), gradients(expected[0], [shift]))


def test_solve_passes_nan_on():
    A = definite(3, 2)
    A[1, 0, 0] = torch.nan
    assert fuse(linalg.inv, strict=True)(A).isnan().all((1, 2)).tolist() == [False, True, False]


def test_an_index_out_of_range_raises():
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        fuse(lambda x, i: x.gather(0, i), strict=True)(randn(2, 3), torch.tensor([[0], [3]]))


def test_a_failed_check_of_arguments_raises():
    fused = fuse(
        lambda scale: torch.distributions.Normal(0.0, scale, validate_args=True).entropy(), strict=True
    )
    with pytest.raises(ValueError, match="check of arguments"):
        fused(torch.tensor([1.0, -1.0]))


def test_ties():
    def assembled(A):
        L, V = torch.linalg.eigh(A)
        return V * L.exp() @ V.mT

    def two_functions(A):
        L, V = torch.linalg.eigh(A)
        return V * L.exp() @ V.mT, V * L.sin() @ V.mT

    A = definite(4, 3).requires_grad_()
    tied = torch.cat([A.detach(), torch.eye(3)[None]]).requires_grad_()
    fused = fuse(assembled, strict=True)
    actual = gradients(fused(tied), [tied])
    with pytest.warns(linalg.TieWarning):
        assert gradients(fuse(two_functions, strict=True)(tied), [tied])[0][-1].isnan().any()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        gradients(fused(A), [A])
        exact = gradients(fuse(linalg.matrix_exph, strict=True)(tied), [tied])
        assert_agree(exact, gradients(linalg.matrix_exph(tied), [tied]))
        warnings.simplefilter("ignore")
        assert_agree(
            actual,
            gradients(torch.vmap(lambda A: (d := linalg.eigh(A))[1] * d[0].exp() @ d[1].mT)(tied), [tied]),
        )
