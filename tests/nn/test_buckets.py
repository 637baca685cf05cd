"""Rows of like length run together: the results are each row's own, and the work follows the real steps."""

import itertools
import math

import numpy as np
import pytest
import torch
from support.layer_loops import INPUT, KINDS, make_layer, random_state, weights_of
from support.nesting import assert_close, assert_same_derivatives, derivatives, leaves, randn, score
from torch import func
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import anyorder
from anyorder._bridge import buckets, padded_launch

STEPS, LENGTHS = 9, [2, 8, 1, 7, 2, 4]
BATCH = len(LENGTHS)


@pytest.fixture
def cheap_launches(monkeypatch):
    """Even a tiny batch is then split, though rows that differ by a step still share a bucket."""
    for name in ("_LAUNCH", "_COPY"):
        monkeypatch.setattr(buckets, name, 0)
    monkeypatch.setattr(buckets, "_IDLE_ROWS", 1)
    monkeypatch.setattr(padded_launch, "_costs_of", padded_launch._costs_of.__wrapped__)


def split(fn):
    """Calls `fn`, and checks that no launch took the whole batch."""
    report = anyorder.explain(fn)
    assert len({launch.description for launch in report.launches}) > 1
    assert not any(f"{STEPS} steps" in launch.description for launch in report.launches)
    return report.result


def with_nan_padding(lengths, width=INPUT, dtype=torch.float64):
    padding = torch.arange(STEPS)[:, None] >= torch.tensor(lengths)
    x = torch.randn(STEPS, len(lengths), width, dtype=dtype)
    return x.masked_fill(padding[..., None], torch.nan).requires_grad_()


def each_alone(layer, x, state, lengths, reset=None, reset_state=None):
    def own(members, row):
        members = [member[:, row, None] for member in leaves(members)]
        return tuple(members) if len(members) > 1 else members[0]

    outputs, finals = [], []
    for row, n in enumerate(lengths):
        resets = (
            {} if reset is None else {"reset": reset[:n, row, None], "reset_state": own(reset_state, row)}
        )
        y, final = layer(x[:n, row, None], own(state, row), **resets)
        outputs.append(torch.nn.functional.pad(y, (0, 0, 0, 0, 0, STEPS - n)))
        finals.append(leaves(final))
    return torch.cat(outputs, 1), [torch.cat(member, 1) for member in zip(*finals, strict=True)]


@pytest.mark.usefixtures("cheap_launches")
class TestResults:
    @pytest.mark.filterwarnings("ignore::anyorder.FallbackWarning")
    def test_a_converted_cell_that_mixes_rows_still_sees_them_all(self):
        class Centred(torch.nn.GRUCell):
            def forward(self, x, h=None):
                return super().forward(x - x.mean(0), h)

        layer, x = anyorder.nn.Recurrent(Centred, INPUT, 4).double(), randn(STEPS, BATCH, INPUT)
        expected = layer(x, lengths=LENGTHS)
        assert_close(anyorder.convert(layer)(x, lengths=LENGTHS), expected)

    def test_lengths_stay_on_the_host_whatever_the_default_device(self):
        layer, x = anyorder.nn.GRU(INPUT, 4).double(), randn(STEPS, BATCH, INPUT)
        with torch.device("meta"):
            found = layer(x, lengths=LENGTHS)
        assert_close(found, layer(x, lengths=LENGTHS))

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    @pytest.mark.parametrize("is_sorted", [False, True])
    def test_packed_input_against_torch(self, is_sorted, dtype):
        ours, stock = (
            home.GRU(INPUT, 4, num_layers=2, bidirectional=True, dtype=dtype)
            for home in (anyorder.nn, torch.nn)
        )
        ours.load_state_dict(stock.state_dict())
        lengths = sorted(LENGTHS, reverse=True) if is_sorted else LENGTHS
        x, state = with_nan_padding(lengths, dtype=dtype), randn(4, BATCH, 4, dtype=dtype)

        def run(layer):
            return layer(pack_padded_sequence(x, lengths, enforce_sorted=is_sorted), state)

        assert_same_derivatives(
            lambda: split(lambda: run(ours)),
            [x, state, weights_of(ours)],
            lambda: run(stock),
            [x, state, weights_of(stock)],
        )

    @pytest.mark.parametrize("kind", [*KINDS[2:], "MinGRU"])
    def test_every_form_of_input_with_resets(self, kind):
        layer, x = make_layer(kind, bidirectional=True), with_nan_padding(LENGTHS)
        state, fresh = random_state(layer, BATCH), random_state(layer, BATCH)
        reset, arguments = torch.rand(STEPS, BATCH) < 0.3, [x, state, fresh, weights_of(layer)]
        expected = derivatives(each_alone(layer, x, state, LENGTHS, reset, fresh), arguments, 1)

        def pack(tensor):
            return pack_padded_sequence(tensor, LENGTHS, enforce_sorted=False)

        def packed():
            y, final = layer(pack(x), state, reset=pack(reset), reset_state=fresh)
            return pad_packed_sequence(y, total_length=STEPS)[0], final

        def padded(x):
            return layer(x, state, lengths=LENGTHS, reset=reset, reset_state=fresh)

        def batch_first():
            layer.batch_first, rows = True, x.transpose(0, 1).contiguous()
            y, final = layer(rows, state, lengths=LENGTHS, reset=reset.T, reset_state=fresh)
            return y.transpose(0, 1), final

        def strided():
            return padded(torch.cat([x, x], 1)[:, :BATCH])

        for run in (packed, lambda: padded(x), strided, batch_first):
            assert_close(derivatives(split(run), arguments, 1), expected)

    def test_a_mask_of_any_pattern(self):
        layer, x = make_layer("SRU", bidirectional=True), randn(STEPS, BATCH, INPUT)
        mask_pad = (torch.arange(STEPS)[:, None] >= torch.tensor(LENGTHS)) | (torch.arange(STEPS) < 1)[
            :, None
        ]
        mask_pad[3] = True
        y, c = split(lambda: layer(x, mask_pad=mask_pad))
        assert not y[mask_pad].any()
        for row, live in enumerate(~mask_pad.T):
            assert_close((y[live, row, None], c[:, row, None]), layer(x[live, row, None]))

    @pytest.mark.parametrize("reverse", [False, True])
    def test_scan_with_constants_of_each_row_and_an_empty_row(self, reverse):
        lengths = [2, 8, 0, 7, 2, 4]
        x, h0, context, w = with_nan_padding(lengths, 3), randn(BATCH, 3), randn(BATCH, 3), randn(3, 3)
        clock = randn(STEPS)

        def step(h, inputs, context=context):
            h = torch.tanh(inputs[0] + h @ w * inputs[1]) * context
            return h, (h, h.sum(-1) > 0)

        def run():
            h, (y, signs) = anyorder.scan(step, h0, (x, clock), lengths=lengths, reverse=reverse)
            assert torch.equal(signs, y.sum(-1) > 0)
            return h, y

        def loops():
            finals, ys = list(h0), [[x.new_zeros(3)] * BATCH for _ in range(STEPS)]
            for row, n in enumerate(lengths):
                for t in range(n)[:: -1 if reverse else 1]:
                    finals[row] = ys[t][row] = step(finals[row], (x[t, row], clock[t]), context[row])[0]
            return torch.stack(finals), torch.stack([torch.stack(y) for y in ys])

        assert_same_derivatives(lambda: split(run), [x, h0, context, w, clock], loops, order=3)

    def test_a_cell_that_holds_a_tensor_for_the_whole_batch(self):
        class Cell(torch.nn.RNNCell):
            def forward(self, x, h):
                return super().forward(x, h) + context

        context = 0
        layer, x = anyorder.nn.Recurrent(Cell, INPUT, 3, dtype=torch.float64), with_nan_padding(LENGTHS)
        context = randn(BATCH, 3)
        _, final = split(lambda: layer(pack_padded_sequence(x, LENGTHS, enforce_sorted=False)))
        h = torch.zeros_like(context)
        for t in range(STEPS):
            h = torch.where(t < torch.tensor(LENGTHS)[:, None], layer.cells[0](x[t], h), h)
        assert_close(final[0], h)

    def test_a_hook_on_a_cell_sees_the_whole_batch_once(self):
        layer, shapes = make_layer("SRU"), []
        layer.rnn_lst[0].register_forward_hook(lambda _, inputs, output: shapes.append(inputs[0].shape))
        split(lambda: layer(with_nan_padding(LENGTHS), lengths=LENGTHS))
        assert shapes == [(STEPS, BATCH, INPUT)]

    @pytest.mark.parametrize("form", ["lengths", "packed", "scan"])
    def test_transforms(self, form):
        layer, x = make_layer("RNN"), torch.randn(STEPS, BATCH, INPUT, dtype=torch.float64)
        w, inputs = torch.randn(INPUT, INPUT, dtype=torch.float64), torch.stack([x, -x])
        places = pack_padded_sequence(
            torch.arange(STEPS * BATCH).view(STEPS, -1), LENGTHS, enforce_sorted=False
        )

        def loss(x, lengths=LENGTHS):
            if form == "scan":
                return score(anyorder.scan(lambda h, x: ((h @ w + x).tanh(),) * 2, x[0], x, lengths=lengths))
            if form == "packed":
                return score(layer(places._replace(data=x.flatten(0, 1)[places.data])))
            return score(layer(x, lengths=lengths))

        def scaled(scales):
            return loss(x * scales)

        def results():
            scales = torch.ones(INPUT, dtype=torch.float64)
            return [
                func.vmap(func.grad(loss))(inputs),
                func.hessian(scaled)(scales),
                func.jacfwd(func.jacfwd(scaled))(scales),
                func.functionalize(loss)(x),
                torch.autograd.functional.hessian(scaled, scales, vectorize=True),
                torch.autograd.functional.jacobian(scaled, scales, vectorize=True, strategy="forward-mode"),
            ]

        actual = split(results)
        with pytest.MonkeyPatch.context() as whole:
            whole.setattr(buckets, "_LAUNCH", math.inf)
            assert_close(actual, results())
        if form != "packed":  # Each sample has its own lengths.
            lengths = torch.tensor([LENGTHS, LENGTHS[::-1]])
            assert_close(func.vmap(loss)(inputs, lengths), torch.stack([*map(loss, inputs, lengths)]))

    @pytest.mark.parametrize("is_reentrant", [False, True])
    def test_a_checkpoint_draws_the_same_dropout_masks(self, is_reentrant):
        layer, x = make_layer("RNN", num_layers=2, dropout=0.5), with_nan_padding(LENGTHS)

        def gradient(call):
            torch.manual_seed(1)
            x.grad = None
            split(lambda: score(call(lambda x: layer(x, lengths=LENGTHS)[0])).backward())
            return x.grad

        assert_close(
            gradient(lambda f: checkpoint(f, x, use_reentrant=is_reentrant)), gradient(lambda f: f(x))
        )

    def test_an_export_serves_other_lengths(self):
        layer, x = make_layer("RNN"), with_nan_padding([STEPS] * BATCH).detach()
        first, other = ({"lengths": torch.tensor(lengths)} for lengths in (LENGTHS, LENGTHS[::-1]))
        assert_close(torch.export.export(layer, (x,), first).module()(x, **other), layer(x, **other))


class Largest(TorchDispatchMode):
    """Notes the size of the largest storage that any operator returns."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [leaf.untyped_storage().nbytes() for leaf in leaves(result) if torch.is_tensor(leaf)]
        self.size = max([self.size, *sizes])
        return result


ONE_LONG_ROW = [20] * 100 + [2000] + [20] * 155


@pytest.mark.parametrize("kind", ["LSTM", "SRU", "MinGRU"])
def test_packed_input_is_never_padded(kind):
    layer = make_layer(kind, bidirectional=True)
    rows = pack_sequence([torch.randn(n, INPUT).double() for n in ONE_LONG_ROW], enforce_sorted=False)
    with Largest() as largest:
        y, _ = layer(rows)
        y.data.sum().backward()
    assert y.data.nbytes <= largest.size <= 4 * y.data.nbytes


def test_a_scan_saves_its_real_steps():
    x, w, saved = randn(2000, 256, 3), randn(3, 3), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        anyorder.scan(lambda h, x: ((h @ w + x).tanh(),) * 2, x[0].detach(), x, lengths=ONE_LONG_ROW)
    real = sum(ONE_LONG_ROW) * x[0, 0].nbytes
    assert real < sum(saved) < 8 * real


def test_a_nearly_full_batch_is_one_launch():
    layer, x = make_layer("RNN"), randn(200, 64, INPUT)
    assert len(anyorder.explain(layer, x, lengths=torch.randint(180, 201, (64,))).launches) == 1


@pytest.mark.parametrize("draw", ["uniform", "lognormal", "pareto"])
def test_buckets_cover_every_step_with_little_to_spare(draw):
    random = np.random.default_rng(0)
    values = random.pareto(1.5, 256) if draw == "pareto" else getattr(random, draw)(0, 1, 256)
    lengths = np.sort((1000 * values / values.max()).astype(int))[::-1]
    costs = buckets.Costs.of(
        multiply_adds=8 << 16, computed=8000, moved=512, weights=8 << 16, launches=1, is_cpu=True
    )
    chosen = buckets.choose_buckets(lengths, 1000, costs)
    assert (chosen[0].start, chosen[-1].stop) == (0, 256)
    assert all(a.stop == b.start for a, b in itertools.pairwise(chosen))
    assert all(own.steps >= lengths[own.start : own.stop].max() for own in chosen)
    assert sum(own.steps * own.rows for own in chosen) < 1.6 * lengths.sum()
