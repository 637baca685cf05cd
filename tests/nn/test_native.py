"""The route that RNN, GRU and LSTM take on an accelerator. With `--triton-on`, these run on that device."""

import copy
import gc
import warnings
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from support.layer_loops import as_state, stock_step
from torch.autograd import forward_ad, grad
from torch.func import functional_call
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import anyorder
from anyorder import _torch, nn
from anyorder.nn._native import blocks

STEPS, BATCH, INPUT, HIDDEN = 6, 3, 7, 5
LENGTHS = [2, 5, 1]
DEEP = {"num_layers": 2, "bidirectional": True}
OPS = ("rnn_tanh", "rnn_relu", "gru", "lstm")


@pytest.fixture(autouse=True)
def device(request):
    """An accelerator needs no block. Any warning, such as cuDNN's about its weights, fails the test."""
    device = torch.device(request.config.getoption("triton_on") or "cpu")
    with (
        anyorder.backend("native") if device.type == "cpu" else nullcontext(),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error", UserWarning)
        yield device


class Refusing(torch.autograd.Function):
    """As cuDNN's op does, and with the zeros that MPS's gives for no cotangent."""

    @staticmethod
    def forward(ctx, trains, x):
        ctx.trains = trains
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        assert ctx.trains, "a backward outside training mode"
        assert not _torch.is_legacy_batched(gradient)
        if not torch.is_grad_enabled():
            return None, gradient
        return None, Refusing.apply(False, gradient.detach().requires_grad_())


@pytest.fixture(autouse=True)
def op_calls(monkeypatch):
    """Holds the ops to what the vendors' versions accept. Lists each call's input and weights."""
    calls = []

    def strict(op):
        def call(*args):
            is_packed = not isinstance(args[3], bool)
            hx, weights, _, _, dropout, trains = args[1 + is_packed : 7 + is_packed]
            assert dropout == 0
            assert all(t.is_contiguous() and t.dtype == args[0].dtype for t in tree_leaves((hx, weights)))
            calls.append((args[0].dtype, [w.detach() for w in weights]))
            return op(Refusing.apply(trains, args[0]), *args[1:])

        return call

    for name in OPS:
        monkeypatch.setattr(torch, name, strict(getattr(torch, name)))
    return calls


def build(device, kind="LSTM", dtype=torch.float32, **options):
    layer = getattr(nn, kind)(INPUT, HIDDEN, **options, dtype=dtype, device=device)
    units, widths = layer.num_layers * (1 + layer.bidirectional), [layer.proj_size or HIDDEN, HIDDEN]
    shapes = [(STEPS, BATCH, INPUT), *[(units, BATCH, width) for width in widths[: 1 + (kind == "LSTM")]]]
    # Transposed, since cuDNN takes only contiguous states.
    x, *state = [torch.randn(s[::-1], dtype=dtype, device=device).permute(2, 1, 0) for s in shapes]
    return layer, x.requires_grad_(), [member.requires_grad_() for member in state]


def loop(layer, x, state, lengths=None, weights=None):
    """In float64, on one row at a time. Returns the output and each member of the final state."""
    weights = {name: w.double() for name, w in (weights or dict(layer.named_parameters())).items()}
    rows = []
    for row, length in enumerate(lengths or [STEPS] * BATCH):
        steps, finals = list(x[:length, row].double()), []
        for depth in range(layer.num_layers):
            outputs = []
            for end in ["", "_reverse"][: 1 + layer.bidirectional]:
                w = {
                    name.split("_l")[0]: t for name, t in weights.items() if name.endswith(f"_l{depth}{end}")
                }
                h, c, ys = state[0][len(finals), row].double(), state[-1][len(finals), row].double(), []
                for x_t in steps[:: -1 if end else 1]:
                    h, c = stock_step(layer.mode, w, x_t, h, c)
                    h = w["weight_hr"] @ h if layer.proj_size else h
                    ys.append(h)
                outputs.append(ys[:: -1 if end else 1])
                finals.append((h, c)[: len(state)])
            steps = [torch.cat(parts) for parts in zip(*outputs, strict=True)]
        output = F.pad(torch.stack(steps), (0, 0, 0, STEPS - length))
        rows.append([output, *map(torch.stack, zip(*finals, strict=True))])
    return [torch.stack(parts, 1) for parts in zip(*rows, strict=True)]


def run(layer, x, state, form="dense"):
    if form != "packed":
        return tree_leaves(layer(x, as_state(state), lengths=LENGTHS if form == "lengths" else None))
    output, final = layer(pack_padded_sequence(x, LENGTHS, enforce_sorted=False), as_state(state))
    return [pad_packed_sequence(output, total_length=STEPS)[0], *tree_leaves(final)]


def derivatives(results, inputs, order):
    """The results, and the gradients of each order, by a plain backward and by a differentiable one."""
    found, level = list(results), results
    for remaining in reversed(range(order)):
        loss = sum(t.double().sin().sum() for t in level) / 4
        found += grad(loss, inputs, retain_graph=True)
        if remaining:
            level = grad(loss, inputs, create_graph=True)
            found += level
    return found


def assert_close(actual, expected, tolerance=2e-5):
    for a, b in zip(actual, expected, strict=True):
        torch.testing.assert_close(
            a.double(), b.double(), rtol=0, atol=tolerance * max(b.abs().max().item(), 1)
        )


def routes(function, *args, **kwargs):
    launches = anyorder.explain(function, *args, **kwargs).launches
    return [("native" if launch.backend == "native" else "scan", launch.order) for launch in launches]


@pytest.mark.parametrize(
    ("kind", "dtype", "options", "form", "order"),
    [
        ("LSTM", torch.float32, {}, "dense", 3),
        ("GRU", torch.float64, {}, "dense", 3),
        ("RNN", torch.float64, DEEP, "packed", 3),
        ("RNN", torch.float32, {"nonlinearity": "relu", "bias": False}, "lengths", 2),
        ("LSTM", torch.float32, {"proj_size": 4, "bias": False}, "dense", 2),
        ("LSTM", torch.float64, {"proj_size": 4, "bidirectional": True}, "lengths", 2),
        ("LSTM", torch.float32, DEEP, "dense", 1),
        ("LSTM", torch.float32, DEEP, "packed", 1),
        ("GRU", torch.float32, DEEP, "lengths", 1),
    ],
)
def test_every_order_equals_the_loop(kind, dtype, options, form, order, device, op_calls):
    layer, x, state = build(device, kind, dtype, **options)
    lengths = None if form == "dense" else LENGTHS
    for row, length in enumerate(lengths or ()):
        x.data[length:, row] = torch.nan
    inputs, tolerance = [x, *state, *layer.parameters()], 1e-11 if dtype is torch.float64 else 1e-4
    expected = derivatives(loop(layer, x, state, lengths), inputs, order)
    assert_close(derivatives(run(layer, x, state, form), inputs, order), expected, tolerance)
    with torch.inference_mode():
        assert_close(run(layer, x, state, form), expected[: 1 + len(state)], tolerance)
    assert len(op_calls) == 2


def test_scans_run_only_for_a_backward_that_is_differentiated(device):
    layer, x, _ = build(device)
    with torch.no_grad():
        assert routes(layer, x) == [("native", 0)]
    assert routes(lambda: layer(x)[0].sum().backward()) == [("native", 0), ("native", 1)]
    penalty = routes(lambda: grad(layer(x)[0].sum(), x, create_graph=True)[0].square().sum().backward())
    assert penalty[:4] == [("native", 0), ("scan", 0), ("scan", 1), ("scan", 2)]
    assert "backend native; order 0; torch.lstm on 6 steps × 3 rows" in str(anyorder.explain(layer, x))


@pytest.mark.parametrize("form", ["dense", "lengths", "packed"])
@pytest.mark.parametrize("training", [True, False])
def test_both_routes_draw_the_same_masks(form, training, device, op_calls):
    layer, x, state = build(device, "RNN", torch.float64, **{**DEEP, "num_layers": 3}, dropout=0.5)
    layer.train(training)
    found = []
    for route in (nullcontext(), anyorder.backend("eager")):
        torch.manual_seed(1)
        with route:
            results = derivatives(run(layer, x, state, form), [x, *state, *layer.parameters()], 2)
        found.append([*results, torch.rand(3, device=device)])
    assert_close(*found, 1e-11)
    assert len(op_calls) == 3
    is_the_loop = torch.allclose(found[0][0], loop(layer, x, state, None if form == "dense" else LENGTHS)[0])
    assert is_the_loop != training


def test_frozen_weights_in_eval_mode(device):
    layer, x, state = build(device)
    layer.eval().requires_grad_(False)
    state = [member.detach() for member in state]
    assert_close(derivatives(run(layer, x, state), [x], 2), derivatives(loop(layer, x, state), [x], 2))


@pytest.mark.parametrize("layout", ["batch_first", "unbatched"])
def test_layouts_and_a_start_of_zeros(layout, device):
    layer, x, state = build(device, batch_first=True)
    expected = loop(layer, x, [torch.zeros_like(member) for member in state], LENGTHS)
    if layout == "unbatched":
        results, expected = layer(x[:, 0], lengths=LENGTHS[0]), [t[:, 0] for t in expected]
    else:
        results, expected[0] = layer(x.transpose(0, 1), lengths=LENGTHS), expected[0].transpose(0, 1)
    assert_close(derivatives(tree_leaves(results), [x], 1), derivatives(expected, [x], 1))
    for result in tree_leaves(results):
        result.detach_()  # A view would refuse.


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_backward_may_be_repeated_and_a_result_changed(kind, device):
    layer, x, state = build(device, kind)
    saved, inputs = [], [x, *state, *layer.parameters()]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.detach()) or t.detach(), lambda t: t
    ):
        y = run(layer, x, state)[0].mul_(2)
    saved = [t for t in saved if t.is_floating_point()]  # oneDNN's backward writes in its own workspace.
    before = [t.clone() for t in saved]
    u, v = torch.randn(2, *y.shape, device=device)
    first, _, third = [grad(y, inputs, seed, retain_graph=True) for seed in (u, v, u)]
    assert all(map(torch.equal, first, third))
    assert saved and all(map(torch.equal, saved, before))
    assert_close(first, grad(2 * loop(layer, x, state)[0], inputs, u.double()))


def test_a_backward_frees_the_input(device):
    layer, x, _ = build(device)
    packed = pack_padded_sequence(x * 2, LENGTHS, enforce_sorted=False)
    loss, held = layer(packed)[0].data.sum(), weakref.ref(packed.data)
    del packed
    loss.backward()
    gc.collect()
    assert held() is None


def mapped_backward(y, x, seeds):
    return torch.vmap(lambda seed: grad(y, x, seed, retain_graph=True)[0])(seeds)


def batched_backward(y, x, seeds):
    return grad(y, x, seeds, is_grads_batched=True)[0]


def backward_with_a_tangent(y, x, seeds):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(grad(y, x, forward_ad.make_dual(seeds[0], seeds[1].clone()))[0]).tangent


@pytest.mark.parametrize("backward", [mapped_backward, batched_backward, backward_with_a_tangent])
def test_a_transformed_backward_of_a_plain_forward(backward, device):
    layer, x, state = build(device)
    seeds = torch.randn(2, STEPS, BATCH, HIDDEN, device=device)
    expected = backward(loop(layer, x, state)[0].float(), x, seeds)
    assert_close([backward(run(layer, x, state)[0], x, seeds)], [expected])


def test_what_the_op_cannot_do_goes_through_scans(device, op_calls):
    layer, x, state = build(device, "RNN")
    ours, plain = (lambda x: run(layer, x, state)[0]), (lambda x: loop(layer, x, state)[0])
    for transform in (
        lambda f: torch.func.jvp(f, (x,), (x.cos(),))[1],
        lambda f: torch.func.grad(lambda x: f(x).square().sum())(x),
        lambda f: torch.vmap(f)(torch.stack((x, -x))),
    ):
        assert_close([transform(ours)], [transform(plain)])
    never = torch.zeros(STEPS, BATCH, device=device)
    assert_close(layer(x, *state, reset=never), loop(layer, x, state))
    assert torch.equal(layer(x, *state, lengths=[2, 0, 1])[1][:, 1], state[0][:, 1])
    assert layer(x[:, :0])[0].shape == (STEPS, 0, HIDDEN)
    with anyorder.recompute(2):
        assert_close([ours(x)], [plain(x)])
    assert "anyorder.scan" in str(torch.export.export(layer, (x.detach(),)).graph)
    assert not op_calls


def test_weights_that_do_not_fit_never_reach_the_op(device, op_calls):
    layer, x, _ = build(device, "RNN")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        functional_call(layer, {"weight_hh_l0": layer.weight_hh_l0[:, :2]}, (x,))
    assert not op_calls


@pytest.mark.parametrize("forward_is_native", [True, False])
def test_a_checkpoint_repeats_the_route_of_its_first_run(forward_is_native, device, op_calls):
    layer, x, state = build(device)
    inputs = [x, *state, *layer.parameters()]
    with anyorder.backend("native" if forward_is_native else "eager"):
        results = checkpoint(run, layer, x, state, use_reentrant=False)
    with anyorder.backend("eager" if forward_is_native else "native"):
        assert_close(derivatives(results, inputs, 2), derivatives(loop(layer, x, state), inputs, 2))
    assert bool(op_calls) == forward_is_native


def test_weights_that_are_computed_or_tied(device, op_calls):
    layer, x, state = build(device)
    layer.bias_hh_l0 = layer.bias_ih_l0
    parametrizations.weight_norm(layer, "weight_hh_l0")
    weights = {name: getattr(layer, name) for name in layer._flat_weights_names}
    inputs, expected = list(layer.parameters()), loop(layer, x, state, weights=weights)
    assert_close(derivatives(run(layer, x, state), inputs, 2), derivatives(expected, inputs, 2))
    assert len(op_calls) == 1


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("autocast", [True, False])
def test_half_precision_stays_half(kind, autocast, device, op_calls):
    half = torch.bfloat16 if device.type == "cpu" else torch.float16
    layer, x, state = build(device, kind, torch.float32 if autocast else half, num_layers=2, dropout=0.25)
    found = []
    for route in (nullcontext(), anyorder.backend("eager")):
        torch.manual_seed(1)
        with route, torch.autocast(device.type, half, enabled=autocast):
            results = run(layer, x, state)
        found.append(derivatives(results, [x, *state, *layer.parameters()], 2))
    assert [dtype for dtype, _ in op_calls] == [half, half]
    assert [t.dtype for t in found[0]] == [t.dtype for t in found[1]]
    assert_close(*found, 8 * torch.finfo(half).eps)


def test_other_scans_run_as_they_do_outside_the_block():
    def step(h, x):
        return h + x, h

    def impure_step(h, x):
        print(end="")
        return h + x, h

    start, xs = torch.zeros(2, 3), torch.ones(4, 2, 3)
    assert [launch.backend for launch in anyorder.explain(anyorder.scan, step, start, xs).launches] == ["cpu"]
    with pytest.warns(anyorder.FallbackWarning):
        anyorder.scan(impure_step, start, xs)


@pytest.fixture
def blocks_as_for_cudnn(device, monkeypatch):
    """On the CPU, a made-up layout with gaps stands in for cuDNN's."""

    def flatten(weights, *_):
        memory, end = weights[0].new_zeros(sum(w.numel() + 3 for w in weights)), 0
        for w in reversed(weights):
            end += w.numel() + 3
            w.set_(memory[end - w.numel() : end].view_as(w))
        return memory

    if device.type == "cpu":
        monkeypatch.setattr(blocks, "runs_cudnn_rnn", lambda *_: True)
        monkeypatch.setattr(blocks, "flatten_for_cudnn", flatten)
    yield
    blocks._block.cache_clear()


@pytest.mark.parametrize("dropout", [0, 0.5])
@pytest.mark.parametrize("origin", ["built", "converted", "copied"])
def test_the_op_gets_its_weights_in_one_block(origin, dropout, device, blocks_as_for_cudnn, op_calls):
    layer, x, state = build(device, num_layers=2, dropout=dropout)
    if origin == "converted":
        layer = torch.nn.LSTM(INPUT, HIDDEN, 2, dropout=dropout, device=device)
        if device.type == "cpu":
            torch.no_grad()(blocks.flatten_for_cudnn)(list(layer.parameters()))
        layer = anyorder.convert(layer)
    layer = (copy.deepcopy(layer) if origin == "copied" else layer).eval()
    inputs = list(layer.parameters())
    places = [w.data_ptr() for w in inputs]
    assert_close(derivatives(run(layer, x, state), inputs, 2), derivatives(loop(layer, x, state), inputs, 2))
    assert all(len({w.untyped_storage().data_ptr() for w in weights}) == 1 for _, weights in op_calls)
    is_in_place = [w.data_ptr() for _, weights in op_calls for w in weights] == places
    assert is_in_place == (origin != "copied")
    assert [w.data_ptr() for w in inputs] == places
