"""What torch.nn and `sru` accept is accepted, and what comes back has the types that theirs has."""

import inspect
import itertools
import warnings

import numpy as np
import pytest
import torch
from support.layer_kinds import BATCH, KINDS, STEPS, WIDTH, make, results, sequences
from support.nesting import fused
from torch.func import functionalize, grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import anyorder
from anyorder import nn
from anyorder._functional.equations import trace_equations

LAYERS = [kind for kind in KINDS if not kind.endswith(("RNNCell", "GRUCell", "LSTMCell"))]
AS_NUMPY = {"scalar": lambda value: np.array(value)[()], "array": np.array}
FUNCTIONS = {
    "scan": lambda x: anyorder.scan(lambda h, x: (h * x, h), x[0], x),
    "unbatched scan": lambda x: anyorder.scan(lambda h, x: (h * x, h), x[0, 0], x[:, 0], batched=False),
    "stacking scan": lambda x: anyorder.scan(lambda h, x: (h * x, torch.stack([h, x])), x[0], x),
    "cumprod": lambda x: [anyorder.cumprod(x, dim) for dim in range(3)],
    "linear_scan": lambda x: [anyorder.linear_scan(0.5, x, dim) for dim in range(3)],
    "allocation_weights": anyorder.allocation_weights,
}


def runner(name):
    """From a sequence to all the tensors that a module or a function returns."""
    if name in FUNCTIONS:
        return lambda x: tree_leaves(FUNCTIONS[name](x))
    module = make(name)
    return lambda x: results(module, x)


@pytest.mark.parametrize("form", AS_NUMPY)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("RNN", "GRU", "LSTM")])
def test_every_option_as_a_numpy_value(kind, form, monkeypatch):
    cls = getattr(nn, kind)

    def as_numpy(value):
        return AS_NUMPY[form](value) if isinstance(value, (int, float)) else value

    def with_numpy_options(*args, **kwargs):
        given = inspect.signature(cls).bind(*args, **kwargs)
        given.apply_defaults()
        return cls(*map(as_numpy, given.args), **tree_map(as_numpy, given.kwargs))

    plain = make(kind)
    monkeypatch.setattr(nn, kind, with_numpy_options)
    assert_close(results(make(kind), sequences()), results(plain, sequences()))


def test_a_numpy_size_leaves_no_trace_in_the_program_that_later_models_share():
    trace_equations.cache_clear()
    odd = nn.SRUCell(WIDTH, WIDTH, layer_norm=True)
    odd.hidden_size, odd.layer_norm.eps = np.int64(WIDTH), np.float64(1e-5)
    plain = nn.SRUCell(WIDTH, WIDTH, layer_norm=True)
    plain.load_state_dict(odd.state_dict())
    assert_close(fused(odd, sequences()), fused(plain, sequences()))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("form", AS_NUMPY)
def test_numpy_values_in_converted_layers_and_in_functions(form):
    number, x = AS_NUMPY[form], sequences().requires_grad_()
    stock = torch.nn.LSTM(WIDTH, WIDTH, proj_size=number(2))
    expected = stock(x)
    assert_close(anyorder.convert(stock)(x), expected)

    def run(n):
        with anyorder.recompute(n(2)):
            return (
                anyorder.scan(
                    lambda h, x: (h * x, h), x[0], x, steps=n(STEPS), batched=n(True), reverse=n(True)
                ),
                anyorder.cumprod(x, n(1), exclusive=n(True), reverse=n(True)),
                anyorder.linear_scan(n(0.5), x, n(-1), init=n(2), reverse=n(False)),
                anyorder.r1_penalty(lambda x: x.sin().sum((0, 2)), x, batch_dim=n(1)),
                anyorder.gradient_penalty(lambda x: x.sum((0, 2)), x, x, batch_dim=n(1), target=n(2.0)),
                anyorder.check_gradients(torch.sin, x[0, 0], order=n(1)).ok,
            )

    assert_close(run(number), run(lambda value: value))


LENGTHS = [4, 2, 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "lengths",
    [
        *[np.array(LENGTHS, dtype) for dtype in ("i1", "u1", "u2", "u4", "u8", ">i4", object)],
        *[torch.tensor(LENGTHS, dtype=dtype) for dtype in (torch.uint8, torch.uint16, torch.uint64)],
        np.sort(LENGTHS)[::-1],
        np.broadcast_to(LENGTHS, (3,)),
        [np.uint64(4), np.array(2), 0],
        list(torch.tensor(LENGTHS)),
        range(4, -1, -2),
    ],
)
def test_lengths_in_any_container_of_integers(lengths):
    layer = make("RNN")
    assert_close(layer(sequences(), lengths=lengths), layer(sequences(), lengths=LENGTHS))


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("sizes", [(0, 4, 2), (3, 0, 2), (0, 0, 2), (WIDTH, WIDTH, 0)])
@pytest.mark.parametrize("kind", ["RNNCell", "GRUCell", "LSTMCell"])
def test_a_cell_with_an_empty_size(kind, sizes):
    cell, x = getattr(torch.nn, kind)(*sizes[:2]), torch.randn(sizes[2], sizes[0])

    def run():
        state = tree_leaves(cell(x, cell(x)))
        return state, torch.autograd.grad(state[0].sum(), cell.bias_hh)

    expected = run()
    anyorder.convert(cell)
    assert_close(run(), expected)


@pytest.mark.parametrize(("steps", "batch"), [(0, BATCH), (STEPS, 0), (0, 0)])
@pytest.mark.parametrize("kind", LAYERS)
def test_no_steps_or_no_rows(kind, steps, batch):
    x = sequences()[:steps, :batch].requires_grad_()
    output, state, *_ = make(kind)(x, lengths=[steps] * batch)
    assert output.shape == x.shape
    assert not any(member.any() for member in tree_leaves(state))
    assert torch.autograd.grad(output.sum(), x, materialize_grads=True)[0].shape == x.shape


def test_cumprod_of_a_single_number():
    x = torch.tensor(2.0)
    assert_close([anyorder.cumprod(x, 0), anyorder.cumprod(x, -1, exclusive=True)], [x.cumprod(0), x / x])


class Series(torch.Tensor):
    pass


@pytest.mark.parametrize("name", [*KINDS, *FUNCTIONS])
def test_a_subclass_of_tensor_is_kept(name):
    run, x = runner(name), sequences().requires_grad_()
    expected, found = run(x), fused(run, x.as_subclass(Series))
    assert {type(result) for result in found} == {Series}
    assert_close(found, expected)
    assert_close(*[torch.autograd.grad(each[0].square().sum(), x) for each in (found, expected)])


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_a_subclass_on_the_state_alone_is_kept(kind):
    x, hx = sequences(), torch.zeros(1, BATCH, WIDTH).as_subclass(Series)
    for library in (torch.nn, nn):
        found = getattr(library, kind)(WIDTH, WIDTH)(*((x, hx) if kind == "GRU" else (x[0], hx[0])))
        assert {type(result) for result in tree_leaves(found)} == {Series}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("form", ["padded", "ragged", "even", "unbatched", "no rows"])
@pytest.mark.parametrize(("kind", "projection"), [("RNN", 0), ("GRU", 0), ("LSTM", 0), ("LSTM", 2)])
def test_autocast_gives_the_dtypes_of_torch_nn(kind, projection, form):
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("torch.nn.LSTM cannot autocast on this processor")
    options = {"proj_size": projection} if projection else {}
    layers = [getattr(library, kind)(WIDTH, WIDTH, **options) for library in (torch.nn, nn)]
    widths = (projection or WIDTH, WIDTH) if kind == "LSTM" else (WIDTH,)
    dtypes = (torch.float32, torch.bfloat16)
    for dtype, of_state in itertools.product(dtypes, [None, *itertools.product(dtypes, repeat=len(widths))]):
        x = sequences().to(dtype)
        x, rows = {
            "padded": (x, (BATCH,)),
            "ragged": (pack_sequence([x[:, 0], x[:2, 1]]), (2,)),
            "even": (pack_sequence([x[:, 0], x[:, 1]]), (2,)),
            "unbatched": (x[:, 0], ()),
            "no rows": (x[:, :0], (0,)),
        }[form]
        hx = of_state and [
            torch.zeros(1, *rows, n, dtype=own) for n, own in zip(widths, of_state, strict=True)
        ]
        with torch.autocast("cpu"):
            returned = [layer(x, hx[0] if hx and len(hx) == 1 else hx) for layer in layers]
        stock, ours = [[getattr(leaf, "dtype", None) for leaf in tree_leaves(each)] for each in returned]
        assert ours == stock, (dtype, of_state)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_autocast_of_a_layer_in_the_other_half_precision(kind):
    stock, x = getattr(torch.nn, kind)(WIDTH, WIDTH, dtype=torch.float16), sequences().half()
    with torch.autocast("cpu", torch.bfloat16):
        expected = stock(x)
        assert_close(anyorder.convert(stock)(x), expected, atol=0.03, rtol=0.03)


@pytest.mark.parametrize("name", [*KINDS, *FUNCTIONS])
def test_functionalize(name):
    run, x = runner(name), sequences()
    assert_close(fused(functionalize(lambda x: run(x.clone().mul_(2))), x), run(2 * x))


COMPOSED = {
    "of grad": lambda f, x: functionalize(grad(f))(x),
    "under grad": lambda f, x: grad(functionalize(f))(x),
    "of vmap": lambda f, x: functionalize(vmap(grad(f)))(x[None])[0],
    "under vmap": lambda f, x: vmap(functionalize(grad(f)))(x[None])[0],
    "under autograd": lambda f, x: torch.autograd.grad(functionalize(f)(x.requires_grad_()), x)[0],
    "without views": lambda f, x: functionalize(grad(f), remove="mutations_and_views")(x),
    "traced": lambda f, x: make_fx(functionalize(grad(f)))(torch.zeros_like(x))(x),
}


@pytest.mark.parametrize("how", COMPOSED)
@pytest.mark.parametrize("kind", ["RNN", "MinGRU"])
def test_functionalize_with_other_transforms(kind, how):
    layer = make(kind)

    def loss(x):
        return layer(x, lengths=LENGTHS)[0].square().sum()

    assert_close(COMPOSED[how](loss, sequences()), grad(loss)(sequences()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated")
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_runs_after_quantize_dynamic(kind):
    module = make(kind).eval()
    quantised = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(module))[0]
    with warnings.catch_warnings():
        if isinstance(module, (nn.Recurrent, nn.DNC)):  # Their steps now hold quantised ops.
            warnings.simplefilter("ignore", anyorder.FallbackWarning)
        assert_close(results(quantised, sequences()), results(module, sequences()), atol=0.2, rtol=0.2)
    if kind == "DNC":
        assert_close(quantised.initial_state(2), module.initial_state(2))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_results_of_functions_are_contiguous_and_are_not_views(name):
    for x in (sequences(), sequences().mT):
        for result in runner(name)(x.requires_grad_()):
            assert result.is_contiguous() or name == "allocation_weights"
            assert not result.detach_().requires_grad


@pytest.mark.parametrize("kind", KINDS)
def test_the_results_of_modules_are_not_views(kind):
    module, x = make(kind), sequences()
    found = [module(x[0, 0])] if kind not in LAYERS else [module(x)[:2]]
    if kind in LAYERS:
        module.batch_first = True
        found += [module(x)[:2], () if kind in ("SRU", "SRUpp") else module(x[0])]
    assert not any(result.detach_().requires_grad for result in tree_leaves(found))


def test_a_batch_first_output_may_be_changed_in_place():
    stock = torch.nn.GRU(WIDTH, WIDTH, batch_first=True)
    expected = torch.autograd.grad(stock(sequences())[0].relu().sum(), stock.weight_hh_l0)
    found = anyorder.convert(stock)(sequences())[0].relu_().sum()
    assert_close(torch.autograd.grad(found, stock.weight_hh_l0), expected)


@pytest.mark.filterwarnings("ignore:::sru")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"layer_norm": True, "normalize_after": True}])
def test_a_converted_sru_with_numpy_options_under_autocast(sru, options, dtype):
    layer, x = sru.SRU(np.array(WIDTH), np.int64(WIDTH), np.array(2), **options), sequences().to(dtype)
    with torch.autocast("cpu"):
        expected = layer(x)
        assert_close(anyorder.convert(layer)(x), expected, atol=0.1, rtol=0.1)


def test_an_sru_takes_no_steps_as_the_package_does_in_inference():
    c0 = torch.randn(2, BATCH, WIDTH)
    assert_close(make("SRU")(sequences()[:0], c0), (sequences()[:0], c0))
