"""`lengths=`, packing and `reset=`: each sequence, and each piece of one, gets what it would get alone."""

import itertools

import numpy as np
import pytest
import torch
from support.layer_loops import (
    BATCH,
    INPUT,
    KINDS,
    STEPS,
    as_state,
    loop,
    make_layer,
    random_state,
    weights_of,
)
from support.nesting import assert_close, assert_same_derivatives, derivatives, leaves, randn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._python_dispatch import TorchDispatchMode

import anyorder

LENGTHS = [2, 5, 1]
RESET = torch.tensor(
    [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 1, 1], [1, 0, 0]]
)  # The last row's is in its padding.


def piece_by_piece(layer, x, state, lengths, reset=None, reset_state=None):
    """Runs the loop on each stretch of each row between resets. The layer is bidirectional."""
    is_forward = (torch.arange(2 * layer.num_layers) % 2 == 0)[:, None, None]
    outputs, finals = [], []
    for row, length in enumerate(lengths):
        given = [member[:, row, None] for member in leaves(state)]
        fresh = (
            [0 * g for g in given] if reset_state is None else [m[:, row, None] for m in leaves(reset_state)]
        )
        cuts = [0, *[t for t in range(1, length) if reset is not None and reset[t, row]], length]
        ys, ends = [], []
        for start, stop in itertools.pairwise(cuts if length else []):
            is_first = torch.where(is_forward, start == 0, stop == length)
            initial = as_state([torch.where(is_first, g, f) for g, f in zip(given, fresh, strict=True)])
            y, end = loop(layer, weights_of(layer), x[start:stop, row, None], initial)
            ys.append(y)
            ends.append(leaves(end))
        outputs.append(torch.cat([*ys, x.new_zeros(len(x) - length, 1, 2 * layer.hidden_size)]))
        finals.append(
            [is_forward * a + ~is_forward * b for a, b in zip(ends[-1], ends[0], strict=True)]
            if ends
            else given
        )
    return torch.cat(outputs, 1), as_state([torch.cat(member, 1) for member in zip(*finals, strict=True)])


def with_nan_padding(lengths, dtype=torch.float64):
    padding = torch.arange(STEPS)[:, None] >= torch.tensor(lengths)
    x = torch.randn(STEPS, BATCH, INPUT, dtype=dtype).masked_fill(padding[..., None], torch.nan)
    return x.requires_grad_(), padding


@pytest.mark.parametrize("lengths", [LENGTHS, [3, 0, 4]])
@pytest.mark.parametrize("kind", KINDS)
def test_lengths(kind, lengths):
    layer = make_layer(kind, bidirectional=True)
    (x, padding), state = with_nan_padding(lengths), random_state(layer)
    assert_same_derivatives(
        lambda: layer(x, state, lengths=torch.tensor(lengths)),
        [x, state, weights_of(layer)],
        lambda: piece_by_piece(layer, x, state, lengths),
    )
    for level in derivatives(layer(x, state, lengths=lengths), [x, state, weights_of(layer)], 2):
        assert not level[0][padding].any()


@pytest.mark.parametrize("kind", KINDS)
def test_packed_input(kind):
    layer = make_layer(kind, bidirectional=True)
    (x, _), state = with_nan_padding(LENGTHS), random_state(layer)

    def run():
        y, final = layer(pack_padded_sequence(x, LENGTHS, enforce_sorted=False), state)
        return pad_packed_sequence(y)[0], final

    assert_same_derivatives(
        run, [x, state, weights_of(layer)], lambda: piece_by_piece(layer, x, state, LENGTHS)
    )


@pytest.mark.parametrize("kind", KINDS)
def test_resets_to_a_learned_state_between_padded_rows(kind):
    layer, lengths = make_layer(kind, bidirectional=True, num_layers=2 if kind == "RNN" else 1), [5, 4, 3]
    (x, _), state, fresh = with_nan_padding(lengths), random_state(layer), random_state(layer)
    assert_same_derivatives(
        lambda: layer(x, state, lengths=lengths, reset=RESET, reset_state=fresh),
        [x, state, fresh, weights_of(layer)],
        lambda: piece_by_piece(layer, x, state, lengths, RESET, fresh),
    )


@pytest.mark.parametrize("kind", ["LSTM", "SRU"])
def test_nothing_crosses_a_reset(kind):
    layer = make_layer(kind, bidirectional=True)
    x, state, reset = randn(STEPS, BATCH, INPUT), random_state(layer), torch.zeros(STEPS, BATCH)
    reset[3, 1] = 1
    y, final = layer(x, state, reset=reset)
    assert_close((y, final), piece_by_piece(layer, x, state, [STEPS] * BATCH, reset))
    for own, other in itertools.permutations([slice(None, 3), slice(3, None)]):
        for (gradient,) in derivatives(layer(x, state, reset=reset)[0][own], [x], 2)[1:]:
            assert not gradient[other, 1].any()
            assert gradient[other, 0].all()


def test_a_reset_at_the_first_step_replaces_the_initial_state():
    layer = make_layer("GRU")
    x, state, fresh = randn(STEPS, BATCH, INPUT), random_state(layer), random_state(layer)
    reset = torch.arange(STEPS)[:, None].expand(STEPS, BATCH) == 0
    assert_close(layer(x, state, reset=reset, reset_state=fresh), layer(x, fresh))


@pytest.mark.parametrize("kind", ["GRU", "SRU"])
def test_every_way_to_spell_the_masks(kind):
    layer, x, lengths = make_layer(kind), randn(STEPS, BATCH, INPUT), [3, 5, 4]
    y, final = layer(x, lengths=lengths, reset=RESET)
    for dtype in (torch.bool, torch.uint8, torch.float16, torch.float64):
        assert_close(layer(x, lengths=np.array(lengths, np.int32), reset=RESET.to(dtype)), (y, final))

    def pack(tensor):
        return pack_padded_sequence(tensor, lengths, enforce_sorted=False)

    assert_close(layer(pack(x), reset=RESET), (pack(y), final))
    assert_close(layer(pack(x), reset=pack(RESET)), (pack(y), final))
    layer.batch_first = True
    assert_close(layer(x.transpose(0, 1), lengths=lengths, reset=RESET.T), (y.transpose(0, 1), final))
    if kind == "GRU":
        assert_close(layer(x[:, 0], lengths=3, reset=RESET[:, 0]), (y[:, 0], final[:, 0]))


def test_all_rows_may_be_empty():
    layer = make_layer("GRU")
    state = random_state(layer)
    y, final = layer(randn(0, BATCH, INPUT), state, lengths=[0] * BATCH)
    assert len(y) == 0
    assert torch.equal(final, state)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"lengths": [1, 2]}, ValueError, r"lengths.*\(3,\).*\(2,\)"),
        ({"lengths": [1, 2, 6]}, ValueError, "lengths.*5.*6"),
        ({"lengths": [1, 2, -1]}, ValueError, "lengths.*-1"),
        ({"lengths": [1.0, 2.0, 2.5]}, TypeError, "lengths.*integers.*float"),
        ({"reset": RESET.T}, ValueError, r"reset.*\(5, 3\).*\(3, 5\)"),
        ({"reset": pack_padded_sequence(RESET, [5, 4, 3])}, ValueError, "reset.*packed"),
        ({"reset_state": torch.zeros(1, 3, 19)}, ValueError, "reset_state.*no reset mask"),
        ({"reset": RESET, "reset_state": torch.zeros(3, 19)}, RuntimeError, r"reset_state.*\(1, 3, 19\)"),
    ],
)
def test_bad_masks(keywords, error, message):
    with pytest.raises(error, match=message):
        make_layer("GRU")(randn(STEPS, BATCH, INPUT), **keywords)


def test_packed_input_has_its_own_lengths():
    with pytest.raises(ValueError, match=r"lengths.*PackedSequence"):
        make_layer("GRU")(pack_padded_sequence(randn(STEPS, BATCH, INPUT), [3, 2, 1]), lengths=[3, 2, 1])


class Work(TorchDispatchMode):
    """Counts the operators that PyTorch dispatches, and the entries that they return."""

    operators = entries = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.operators += 1
        self.entries += sum(leaf.numel() for leaf in leaves(result) if isinstance(leaf, torch.Tensor))
        return result


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_penalty_step_has_a_fixed_number_of_operators_and_linear_work(kind, packed):
    layer = make_layer(kind, bidirectional=True)

    def work(steps):
        x, state, lengths = randn(steps, BATCH, INPUT), random_state(layer), [steps // 2, steps, 1]
        if packed:
            x = pack_padded_sequence(x, lengths, enforce_sorted=False)
        with anyorder.backend("cpu"), Work() as counted:
            derivatives(
                layer(x, state, lengths=None if packed else lengths), [x, state, weights_of(layer)], 2
            )
        return counted

    work(4)
    short, long = work(20), work(200)
    assert 0 < short.operators == long.operators
    assert long.entries < 11 * short.entries
