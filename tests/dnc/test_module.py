"""The DNC as a module: its state, its layouts, its weightings, and bad input."""

import copy
import pickle

import pytest
import torch
from support.dnc_loop import (
    BATCH,
    CONTROLLERS,
    HEADS,
    HIDDEN,
    INPUTS,
    OUTPUTS,
    SLOTS,
    STEPS,
    WIDTH,
    loop,
    make,
    map_state,
    piece_of_interface,
    random_state,
)
from support.nesting import assert_close, fused, leaves
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import anyorder
from anyorder.nn import DNC, DNCState


@pytest.fixture(autouse=True)
def values_only():
    """These tests then share kernels, since none saves anything for a backward."""
    with torch.no_grad():
        yield


@pytest.fixture
def x():
    return torch.randn(STEPS, BATCH, INPUTS, dtype=torch.float64)


def test_shapes_and_names(x):
    model = make()
    output, state, weightings = model(x, return_weightings=True)
    assert output.shape == (STEPS, BATCH, OUTPUTS)
    assert map_state(lambda part: part.shape[1:], state)._asdict() == {
        "controller": ((HIDDEN,), (HIDDEN,)),
        "memory": (SLOTS, WIDTH),
        "usage": (SLOTS,),
        "precedence": (SLOTS,),
        "links": (SLOTS, SLOTS),
        "write_weights": (SLOTS,),
        "read_weights": (HEADS, SLOTS),
        "read_vectors": (HEADS, WIDTH),
    }
    assert torch.equal(weightings.read[-1], state.read_weights)
    assert torch.equal(weightings.write[-1], state.write_weights)
    assert model.interface.out_features == HEADS * WIDTH + 3 * WIDTH + 5 * HEADS + 3
    assert make(output_size=None).output.out_features == INPUTS


@pytest.mark.parametrize("controller", CONTROLLERS)
def test_passing_the_state_back_continues_the_sequence(controller, x):
    model = make(controller)
    first, state = fused(model, x[:2])
    before = map_state(torch.clone, state)
    second, final = fused(model, x[2:], state)
    assert isinstance(final, DNCState)
    assert_close([torch.cat([first, second]), final], loop(model, x)[:2])
    assert all(map(torch.equal, leaves(state), leaves(before)))


def test_detach_keeps_the_values_and_drops_the_history():
    state = random_state(make())
    detached = state.detach()
    assert isinstance(detached, DNCState)
    assert not any(part.requires_grad for part in leaves(detached))
    assert_close(detached, state)


def test_three_ways_to_more_slots(x):
    model, larger = make(), make(memory_slots=9)
    larger.load_state_dict(model.state_dict())
    expected = loop(larger, x)[:2]
    assert expected[1].links.shape == (BATCH, 9, 9)
    assert_close(fused(larger, x), expected)
    assert_close(fused(model, x, model.initial_state(BATCH, memory_slots=9)), expected)
    model.memory_slots = 9
    assert_close(fused(model, x), expected)


def test_a_memory_set_by_hand_stores_a_sequence_and_replays_it_in_order():
    """The first four inputs are written to free slots. Then the head follows the links from the first."""
    model = DNC(INPUTS, INPUTS, memory_slots=SLOTS, slot_size=WIDTH, read_heads=1, controller="feedforward")
    for weight in model.parameters():
        weight.zero_()
    model.controller.weight[:, :INPUTS] = 30 * torch.eye(INPUTS)
    model.interface.weight[piece_of_interface(model, "write vector"), :WIDTH] = torch.eye(WIDTH)
    model.interface.weight[piece_of_interface(model, "write gate"), WIDTH] = 30
    for name, value in {"free gates": -30, "allocation gate": 30, "read modes": [0, 0, 30]}.items():
        model.interface.bias[piece_of_interface(model, name)] = torch.tensor(value)
    data = torch.tensor([[1.0, -1, 1], [-1, -1, 1], [1, 1, 1], [-1, 1, -1]])

    _, state, weightings = model(torch.cat([data, torch.ones(4, 1)], 1), return_weightings=True)
    torch.testing.assert_close(weightings.write, torch.eye(4, SLOTS))
    state = state._replace(read_weights=torch.eye(1, SLOTS))
    for expected in data[1:]:
        state = model(-torch.ones(1, INPUTS), state, return_weightings=True)[1]
        torch.testing.assert_close(state.read_vectors[0], expected)


def test_weightings_and_links_sum_to_at_most_one():
    model = make()
    model.interface.weight *= 30  # Gates saturate.
    _, state, (read, write) = model(torch.randn(50, BATCH, INPUTS).double(), return_weightings=True)
    for weights in (read, write, state.precedence, state.links, state.links.mT, state.usage[..., None]):
        assert weights.min() > -1e-12
        assert weights.sum(-1).max() < 1 + 1e-12
    assert not state.links.diagonal(0, 1, 2).any()


def test_batch_first_moves_output_and_weightings_but_not_the_state(x):
    model, lengths = make(batch_first=True), [2, STEPS, 1]
    output, state, weightings = fused(model, x.transpose(0, 1), lengths=lengths, return_weightings=True)
    actual = output.transpose(0, 1), state, [weights.transpose(0, 1) for weights in weightings]
    assert_close(actual, loop(model, x, lengths=lengths))


def test_one_sequence_has_no_batch_axis_anywhere(x):
    model = make()
    first, state = fused(model, x[:2, 0], model.initial_state(None))
    second, state = fused(model, x[2:, 0], state)
    output, final, _ = loop(model, x[:, :1])
    assert_close([torch.cat([first, second]), state], [output[:, 0], map_state(lambda part: part[0], final)])


def test_packed_input_gives_packed_output_and_weightings(x):
    model, lengths = make(), [2, STEPS, 1]
    packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
    output, state, weightings = fused(model, packed, return_weightings=True)
    output, *weightings = [pad_packed_sequence(series)[0] for series in (output, *weightings)]
    assert_close([output, state, weightings], loop(model, x, lengths=lengths))


@pytest.mark.parametrize("learned", [False, True])
def test_a_reset_starts_one_row_afresh(learned, x):
    model, reset = make("feedforward"), torch.zeros(STEPS, BATCH)
    reset[3, 1] = 1
    restart = random_state(model) if learned else None
    expected = loop(model, x)[0]
    expected[3:, 1] = loop(model, x[3:], restart)[0][:, 1]
    assert_close(fused(model, x, reset=reset, reset_state=restart)[0], expected)


def test_no_rows(x):
    output, state = make()(x[:, :0])
    assert output.shape == (STEPS, 0, OUTPUTS)
    assert state.links.shape == (0, SLOTS, SLOTS)


def test_half_precision_is_computed_in_float32(x):
    """In float16 itself the cosine's epsilon would be subnormal."""
    model = make(dtype=torch.float16)
    output, state = fused(model, x.half())
    assert {part.dtype for part in leaves([output, state])} == {torch.float16}
    torch.testing.assert_close(output.double(), loop(model, x.half())[0], atol=1e-3, rtol=0)


def test_copies_and_pickles_of_a_used_model_and_its_state(x):
    model = make()
    state = model(x)[1]
    expected = model(x, state)
    stored = pickle.dumps((model, state))
    assert b"anyorder.nn._" not in stored
    for other, other_state in (pickle.loads(stored), copy.deepcopy((model, state))):
        assert all(map(torch.equal, leaves(other(x, other_state)), leaves(expected)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_slots": 0}, "memory_slots: expected a positive integer, got 0"),
        ({"slot_size": -1}, "slot_size: expected a positive integer, got -1"),
        ({"read_heads": 0}, "read_heads: expected a positive integer, got 0"),
        ({"output_size": 0}, "output_size: expected a positive integer, got 0"),
        ({"controller": "rnn"}, "controller: expected one of .*'feedforward'.*got 'rnn'"),
    ],
)
def test_bad_constructor_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        make(**options)


def changed(model, **fields):
    return model.initial_state(BATCH)._replace(**fields)


BAD_CALLS = {
    "input: expected a last axis of input_size, 4, got 3": lambda m, x: m(x[..., :3]),
    "input: expected 2-D or 3-D, got 4-D": lambda m, x: m(x[None]),
    "input: expected a tensor, got list": lambda m, x: m(x.tolist()),
    "input: expected dtype torch.float64, got torch.float32": lambda m, x: m(x.float()),
    "input: expected device cpu, got meta": lambda m, x: m(x.to("meta")),
    "input: expected at least 1 step": lambda m, x: m(x[:0]),
    "lengths: expected values from 0 to the number of steps": lambda m, x: m(x, lengths=[1, 2, STEPS + 1]),
    "lengths: expected one length per row": lambda m, x: m(x, lengths=[1, 2]),
    "state: expected a DNCState, got a tuple of 2": lambda m, x: m(x, (x[0], x[0])),
    "state.controller: expected a tuple of 2 for the lstm controller, got a tuple of 1": (
        lambda m, x: m(x, make("gru").initial_state(BATCH))
    ),
    r"state.controller\[0\]: expected shape \(3, 19\), got \(2, 19\)": lambda m, x: m(x, m.initial_state(2)),
    "state.memory: expected a tensor, got NoneType": lambda m, x: m(x, changed(m, memory=None)),
    r"state.memory: expected shape \(3, 5, 3\), got \(4,\)": lambda m, x: m(x, changed(m, memory=x[0, 0])),
    r"state.usage: expected shape \(3, 5\), got \(3, 4\)": lambda m, x: m(x, changed(m, usage=x[0])),
    "state.usage: expected dtype torch.float64": lambda m, x: m(x, changed(m, usage=torch.ones(3, 5))),
    r"reset_state.memory: expected shape \(3, 5, 3\), got \(3, 9, 3\)": (
        lambda m, x: m(x, reset=x[..., 0] > 0, reset_state=m.initial_state(BATCH, memory_slots=9))
    ),
    "memory_slots: expected a positive integer, got 0": lambda m, x: m.initial_state(1, memory_slots=0),
    "memory_slots: expected a positive integer, got 2.5": lambda m, x: make(memory_slots=2.5),
    "batch: expected None, or zero or more rows, got -1": lambda m, x: m.initial_state(-1),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_calls_are_named_before_any_kernel_runs(message, x):
    def call():
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            BAD_CALLS[message](make(), x)

    assert not anyorder.explain(call).launches
