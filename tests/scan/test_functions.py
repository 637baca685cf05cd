"""A user's `autograd.Function` in a step, against the plain loop."""

import math

import pytest
import torch
from support.steps import assert_matches_loop, assert_same_derivatives, loop, randn
from torch.autograd import Function, forward_ad
from torch.autograd.function import once_differentiable

import anyorder


def function(forward, backward, **members):
    static = {name: staticmethod(f) if callable(f) else f for name, f in members.items()}
    return type(
        "Custom",
        (Function,),
        {"forward": staticmethod(forward), "backward": staticmethod(backward), **static},
    )


class ATan(Function):
    @staticmethod
    def forward(ctx, v, alpha):
        ctx.save_for_backward(v)
        ctx.alpha = alpha
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, grad):
        (v,) = ctx.saved_tensors
        return ctx.alpha / 2 / (1 + (math.pi / 2 * ctx.alpha * v).pow_(2)) * grad.clone(), None


class Boxcar(Function):
    @staticmethod
    def forward(ctx, v):
        if v.requires_grad:
            ctx.save_for_backward(v)
        return (v >= 0).to(v)

    @staticmethod
    def backward(ctx, grad):
        if not ctx.needs_input_grad[0]:
            return None
        passed = grad.clone()
        passed[ctx.saved_tensors[0].abs() > 0.7] = 0
        return passed


class Exp(Function):
    """Keeps its input, its result and an intermediate, of which the last has no derivative."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, scale=0.5):
        return (scale * x).exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], output, inputs[0].cos())

    @staticmethod
    def backward(ctx, grad):
        x, y, constant = ctx.saved_tensors
        return grad * y * constant + grad * x.sin(), None


class Several(Function):
    @staticmethod
    def forward(ctx, a, b, c):
        total, mask = (a * b).sum(-1, keepdim=True), (a > 0).to(a.dtype)
        ctx.mark_non_differentiable(mask)
        ctx.held, ctx.total = (a, b), total
        return a + c, mask, total, a.argmax(-1), "text"

    @staticmethod
    def backward(ctx, first, mask, total, index, text):
        a, b = ctx.held
        return first.tanh() + total * b * ctx.total + mask, total * a, None


class Product(Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad @ w.T.sign(), (x.T @ grad).clamp(-1, 1)


class Nested(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return Exp.apply(x)

    @staticmethod
    def backward(ctx, grad):
        return Exp.apply(grad * 0.1) * grad * ctx.saved_tensors[0]


Round = function(lambda ctx, x: x.round(), lambda ctx, g: g)
Reverse = function(lambda ctx, x: x.view_as(x), lambda ctx, g: -0.3 * g)
Clip = function(lambda ctx, x: x, lambda ctx, g: g.clamp(-0.4, 0.4))
ClipNorm = function(lambda ctx, x: x.clone(), lambda ctx, g: g / (1 + g.square().sum()))
Stop = function(lambda ctx, x: x * 2, lambda ctx, g: None)


def several(h, w):
    first, mask, total, index, _ = Several.apply(h, h.cos(), h.sin())
    return first * mask + total + index[:, None]


USES = {
    "surrogate": lambda h, w: ATan.apply(h - 0.1, 2.0),
    "asks who requires grad": lambda h, w: Boxcar.apply(h),
    "setup_context": lambda h, w: Exp.apply(h),
    "several": several,
    "one of several unused": lambda h, w: Several.apply(h, h, h)[2],
    "straight through": lambda h, w: Round.apply(3 * h),
    "reversal": lambda h, w: Reverse.apply(h),
    "equal calls clip apart": lambda h, w: 3 * Clip.apply(h) + 5 * Clip.apply(h),
    "norm over the batch": lambda h, w: ClipNorm.apply(h),
    "no gradient": lambda h, w: Stop.apply(h),
    "weight and state": Product.apply,
    "constant weight": lambda h, w: Product.apply(h, w.detach()),
    "weight alone": lambda h, w: h @ Clip.apply(w),
    "weight kept as result": lambda h, w: h @ Exp.apply(w),
    "in a backward": lambda h, w: Nested.apply(h),
    "gradients off": torch.no_grad()(lambda h, w: Exp.apply(h)),
}


def cell(use, w):
    def step(h, x):
        s = use(h * 0.5 + x, w)
        return (h * 0.5 + s @ w if s.shape == h.shape else h * s).tanh(), s

    return step


@pytest.mark.parametrize("name", USES)
def test_every_order_is_the_loops(name):
    w = randn(4, 4, scale=0.5)
    order = 3 if name in ("surrogate", "setup_context") else 2
    assert_matches_loop(cell(USES[name], w), randn(3, 4), randn(3, 3, 4), [w], backend="eager", order=order)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_kernels(dtype):
    w = randn(4, 4, dtype=dtype, scale=0.5)
    step = cell(lambda h, w: ATan.apply(Clip.apply(h), 2.0), w)
    assert_matches_loop(step, randn(3, 4, dtype=dtype), randn(5, 3, 4, dtype=dtype), [w])


@pytest.mark.parametrize("read", [0, 1], ids=["final", "ys"])
def test_a_backward_runs_only_where_a_gradient_arrives(read):
    unit = function(_copy, lambda ctx, g: g / g.norm(dim=-1, keepdim=True) + 1)
    h, xs = randn(2, 3), randn(3, 2, 3)

    def step(h, x):
        return unit.apply(h * x).sin(), unit.apply(h).cos()

    with anyorder.backend("eager"):
        assert_same_derivatives(anyorder.scan(step, h, xs)[read], loop(step, h, xs)[read], [h, xs])


@pytest.mark.scan_only
def test_rows_stay_apart_so_lengths_work():
    w, h, xs = randn(4, 4), randn(2, 4), randn(4, 2, 4)
    step = cell(lambda h, w: several(Product.apply(h, w.detach()), w), w)
    with anyorder.backend("eager"):
        final, _ = anyorder.scan(step, h, xs, lengths=[4, 2])
    rows = [loop(step, h[i : i + 1], xs[:n, i : i + 1])[0] for i, n in enumerate([4, 2])]
    assert_same_derivatives(final, torch.cat(rows), [w, h, xs])


def test_under_transforms_that_pytorch_allows():
    w, h, xs = randn(4, 4, scale=0.5), randn(2, 4), randn(2, 3, 2, 4)

    def slopes(run):
        def loss(w, xs):
            return run(cell(lambda h, w: Exp.apply(h), w), h, xs)[1].sum()

        return torch.vmap(torch.func.grad(loss), (None, 0))(w, xs)

    with anyorder.backend("eager"):
        torch.testing.assert_close(slopes(anyorder.scan), slopes(loop))


def test_transforms_that_pytorch_rejects_still_raise():
    def loss(h):
        return anyorder.scan(lambda h, _: (Round.apply(h), None), h, steps=2)[0].sum()

    with pytest.raises(RuntimeError, match="setup_context"):
        torch.func.grad(loss)(torch.ones(2, 2))


def test_forward_mode_uses_the_functions_own_rule():
    double = function(lambda ctx, x: x.clone(), lambda ctx, g: g, jvp=lambda ctx, t: 2 * t)
    with forward_ad.dual_level(), pytest.warns(anyorder.FallbackWarning, match="forward mode"):
        h = forward_ad.make_dual(torch.ones(2, 1), torch.ones(2, 1))
        final, _ = anyorder.scan(lambda h, _: (double.apply(h), None), h, steps=3)
        assert forward_ad.unpack_dual(final).tangent.tolist() == [[8], [8]]


def _dirty(ctx, x):
    ctx.mark_dirty(x)
    return x.mul_(2)


def _counting(ctx, g):
    ctx.count = 1
    return g


def _holding(ctx, x):
    ctx.x = x
    return x * 2


def _changed_later(h):
    y = function(_holding, lambda ctx, g: g * ctx.x).apply
    return lambda h: y(h) + h.mul_(3)


def _copy(ctx, x):
    return x.clone()


REFUSED = {
    "once_differentiable": function(_copy, once_differentiable(lambda ctx, g: 2 * g)).apply,
    "works in place": function(_dirty, lambda ctx, g: 2 * g).apply,
    "backward appends": function(_copy, lambda ctx, g, log=[]: log.append(1) or g).apply,
    "backward sets": function(_copy, _counting).apply,
    "backward draws": function(_copy, lambda ctx, g: g + 0 * torch.rand_like(g)).apply,
    "gradients are enabled": function(_copy, lambda ctx, g: g * (1 + torch.is_grad_enabled())).apply,
    "inputs require grad": function(lambda ctx, x: x * (1 + x.requires_grad), lambda ctx, g: g).apply,
    "Function holds": _changed_later(None),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_refusals_give_the_loop(reason):
    h, xs = randn(2, 3), randn(3, 2, 3)

    def step(h, x):
        return REFUSED[reason](h + x).tanh(), None

    with pytest.warns(anyorder.FallbackWarning, match=reason):
        actual = anyorder.scan(step, h, xs)
    assert_same_derivatives(actual, loop(step, h, xs), [h, xs], order=1)


@pytest.mark.parametrize("change", [lambda s: s.update(scale=3.0), lambda s: s["mask"].mul_(2)])
@pytest.mark.scan_only
def test_state_that_changes_before_the_backward_raises(change):
    settings = {"scale": 2.0, "mask": torch.ones(1)}
    scaled = function(_copy, lambda ctx, g: g * settings["scale"] * settings["mask"])
    h = randn(2, 1)
    with anyorder.backend("eager"):
        final, _ = anyorder.scan(lambda h, _: (scaled.apply(h), None), h, steps=2)
    assert torch.autograd.grad(final.sum(), h, retain_graph=True)[0].tolist() == [[4], [4]]
    change(settings)
    with pytest.raises(RuntimeError, match="has changed since the scan ran"):
        final.sum().backward()
