"""RNN, GRU, LSTM and their cells against torch.nn's."""

import copy
import inspect
import io

import pytest
import torch
from support.layer_loops import BATCH, HIDDEN, INPUT, STEPS, as_state, random_state
from support.nesting import as_double, assert_close, assert_same_derivatives, leaves, randn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence

import anyorder
from anyorder import nn

LAYERS = ["RNN", "GRU", "LSTM"]
CELLS = ["RNNCell", "GRUCell", "LSTMCell"]


def twins(kind, dtype=torch.float64, **options):
    """Our module, and torch's in float64 with the same weights."""
    ours = getattr(nn, kind)(INPUT, HIDDEN, **options, dtype=dtype)
    stock = getattr(torch.nn, kind)(INPUT, HIDDEN, **options, dtype=torch.float64)
    stock.load_state_dict(ours.state_dict())
    return ours, stock


def assert_twins_agree(ours, stock, x, state, order=2, prepare=lambda x: x):
    x64, *state64 = as_double([x, state])

    def run(module, x, state):
        torch.manual_seed(1)
        return module(prepare(x), state)

    assert_same_derivatives(
        lambda: run(ours, x, state),
        [x, state, *ours.parameters()],
        lambda: run(stock, x64, as_state(state64)),
        [x64, state64, *stock.parameters()],
        order,
    )


@pytest.mark.parametrize(("dtype", "order"), [(torch.float64, 4), (torch.float32, 2)])
@pytest.mark.parametrize("kind", LAYERS)
def test_every_order(kind, dtype, order):
    ours, stock = twins(kind, dtype)
    assert_twins_agree(ours, stock, randn(STEPS, BATCH, INPUT, dtype=dtype), random_state(ours), order)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("RNN", {"nonlinearity": "relu", "bias": False}),
        ("RNN", {"num_layers": 3, "dropout": 0.4}),
        ("GRU", {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        ("GRU", {"bias": False}),
        ("LSTM", {"proj_size": 4, "bidirectional": True}),
        ("LSTM", {"proj_size": 7, "bias": False, "num_layers": 2}),
    ],
)
def test_options(kind, options):
    ours, stock = twins(kind, **options)
    x = randn(BATCH, STEPS, INPUT) if ours.batch_first else randn(STEPS, BATCH, INPUT)
    assert_twins_agree(ours, stock, x, random_state(ours))
    assert_close(ours.eval()(x), stock.eval()(x))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_unbatched_input(kind, batch_first):
    ours, stock = twins(kind, batch_first=batch_first)
    state = as_state([randn(1, HIDDEN) for _ in leaves(random_state(ours))])
    assert_twins_agree(ours, stock, randn(STEPS, INPUT), state)


@pytest.mark.parametrize("lengths", [[5, 2, 1], [2, 5, 1], [1, 3, 3]])
@pytest.mark.parametrize("kind", LAYERS)
def test_packed_input(kind, lengths):
    ours, stock = twins(kind, bidirectional=True, batch_first=True)
    x = randn(STEPS, BATCH, INPUT)

    def pack(x):
        return pack_padded_sequence(x, lengths, enforce_sorted=lengths == [5, 2, 1])

    assert_twins_agree(ours, stock, x, random_state(ours), prepare=pack)
    torch.testing.assert_close(ours(pack(x))[0][1:], stock(pack(x))[0][1:])


@pytest.mark.parametrize("kind", LAYERS)
def test_no_rows(kind):
    ours, stock = twins(kind)
    x = randn(STEPS, 0, INPUT)
    assert_close(ours(x), stock(x))


@pytest.mark.parametrize(("dtype", "order"), [(torch.float64, 3), (torch.float32, 2)])
@pytest.mark.parametrize("kind", CELLS)
def test_cells(kind, dtype, order):
    ours, stock = twins(kind, dtype)
    for batch in [(BATCH,), ()]:
        state = as_state([randn(*batch, HIDDEN, dtype=dtype) for _ in range(1 + (kind == "LSTMCell"))])
        x = randn(*batch, INPUT, dtype=dtype)
        assert_twins_agree(ours, stock, x, state, order)
        assert_close(ours(x), stock(x.double()))


def test_relu_cell_without_bias():
    ours, stock = twins("RNNCell", bias=False, nonlinearity="relu")
    assert_twins_agree(ours, stock, randn(BATCH, INPUT), randn(BATCH, HIDDEN))


@pytest.mark.parametrize("kind", LAYERS + CELLS)
def test_is_the_stock_module_in_all_but_forward(kind):
    options = {"num_layers": 2, "bidirectional": True} if kind in LAYERS else {}
    modules = []
    for library in (nn, torch.nn):
        torch.manual_seed(3)
        modules.append(getattr(library, kind)(INPUT, HIDDEN, **options))
    ours, stock = modules
    assert isinstance(ours, type(stock))
    assert repr(ours) == repr(stock)
    own, stocks = (inspect.signature(type(module).__init__).parameters for module in modules)
    # `skip_init` needs `device` named, which the stock layers leave in `**kwargs`.
    assert [p for p in own.values() if p.name in stocks or p.name != "device"] == list(stocks.values())
    assert all(hasattr(ours, name) for name in vars(stock))
    assert list(ours.state_dict()) == list(stock.state_dict())
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    if kind in LAYERS:
        ours.flatten_parameters()
        torch.testing.assert_close(ours.all_weights, stock.all_weights, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["LSTM", "GRUCell", "SRU"])
def test_copies_and_pickles_have_their_own_weights(kind):
    module = getattr(nn, kind)(INPUT, HIDDEN).double()
    x = randn(BATCH, INPUT) if kind == "GRUCell" else randn(STEPS, BATCH, INPUT)
    torch.func.functional_call(module, {name: 2 * w for name, w in module.named_parameters()}, x)
    expected, file = module(x), io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    copies = [copy.deepcopy(module), torch.load(file, weights_only=False)]
    for weight in module.parameters():
        weight.data.zero_()
    for other in copies:
        assert_close(other(x), expected)
    assert not leaves(module(x))[0].any()


def test_flat_weights_follow_the_parameters():
    lstm = nn.LSTM(INPUT, HIDDEN, device="meta")
    lstm.load_state_dict(torch.nn.LSTM(INPUT, HIDDEN).state_dict(), assign=True)
    assert list(map(id, lstm._flat_weights)) == list(map(id, lstm.parameters()))


def zeros(*shape, **options):
    return torch.zeros(shape, **{"dtype": torch.float64, **options})


X, H = zeros(STEPS, BATCH, INPUT), zeros(1, BATCH, HIDDEN)
# The input, one member of the state, and what the message must say.
BAD_FOR_LAYERS = {
    "rank 1": (zeros(INPUT), None, "input.*2-D or 3-D.*1-D"),
    "rank 4": (X[None], None, "input.*2-D or 3-D.*4-D"),
    "width": (X[..., :6], None, "input.*7.*6"),
    "no steps": (X[:0], None, "input.*1 step.*0"),
    "dtype": (X.float(), None, "input.*float64.*float32"),
    "integers": (X.long(), None, "input.*float64.*int64"),
    "list": ([X], None, "input.*tensor.*list"),
    "state batch": (X, H[:, :1], r"hx.*\(1, 3, 19\).*\(1, 1, 19\)"),
    "state width": (X, H[..., :4], r"hx.*\(1, 3, 19\).*\(1, 3, 4\)"),
    "state layers": (X, zeros(2, BATCH, HIDDEN), r"hx.*\(1, 3, 19\).*\(2, 3, 19\)"),
    "state unbatched": (X, H[:, 0], r"hx.*\(1, 3, 19\).*\(1, 19\)"),
    "state batched": (X[:, 0], H, r"hx.*\(1, 19\).*\(1, 3, 19\)"),
    "state dtype": (X, H.float(), "hx.*float64.*float32"),
    "state device": (X, H.to("meta"), "hx.*cpu.*meta"),
    "state tuple": (X, (H, H), "hx.*tensor.*tuple"),
}
BAD_FOR_CELLS = {
    "rank": (X, None, "input.*1-D or 2-D.*3-D"),
    "width": (X[0, :, :6], None, "input.*7.*6"),
    "dtype": (X[0].float(), None, "input.*float64.*float32"),
    "state rank": (X[0], H, "hx.*1-D or 2-D.*3-D"),
    "state batch": (X[0], H[0, :1], r"hx.*\(3, 19\).*\(1, 19\)"),
    "state width": (X[0], H[0, :, :4], r"hx.*\(3, 19\).*\(3, 4\)"),
    "state batched": (X[0, 0], H[0], r"hx.*\(19,\).*\(3, 19\)"),
    "state unbatched": (X[0], H[0, 0], r"hx.*\(3, 19\).*\(19,\)"),
    "state dtype": (X[0], H[0].float(), "hx.*float64.*float32"),
}


def assert_fails_like_torch(kind, x, state, message):
    ours, stock = twins(kind)
    with pytest.raises((ValueError, RuntimeError, TypeError, AttributeError, IndexError)) as stock_error:
        stock(x, state)

    def call():
        # For a state of the wrong rank torch's cells mostly give RuntimeError, but some an IndexError.
        with pytest.raises(
            RuntimeError if stock_error.type is IndexError else stock_error.type, match=message
        ):
            ours(x, state)

    assert not anyorder.explain(call).launches


@pytest.mark.parametrize(
    ("kind", "x", "state", "message"),
    [
        pytest.param(kind, *case, id=f"{kind}-{name}")
        for kind in LAYERS
        for name, case in BAD_FOR_LAYERS.items()
    ]
    + [
        pytest.param(kind, *case, id=f"{kind}-{name}")
        for kind in CELLS
        for name, case in BAD_FOR_CELLS.items()
    ],
)
def test_bad_input(kind, x, state, message):
    assert_fails_like_torch(
        kind, x, (state, state) if "LSTM" in kind and state is not None else state, message
    )


@pytest.mark.parametrize(
    ("kind", "x", "state"), [("LSTM", X, (H,) * 3), ("LSTM", X, torch.cat((H, H))), ("LSTMCell", X[0], H[0])]
)
def test_state_that_is_no_pair(kind, x, state):
    assert_fails_like_torch(kind, x, state, r"hx.*pair \(h, c\)")


def test_bad_packed_input():
    assert_fails_like_torch("GRU", pack_sequence([X[0, :, :6]]), None, "input.*7.*6")
    assert_fails_like_torch("GRU", pack_sequence([X]), None, "input.*2-D packed data")


def test_input_on_another_device():
    with pytest.raises(RuntimeError, match=r"input.*cpu.*meta"):
        twins("GRU")[0](X.to("meta"))
