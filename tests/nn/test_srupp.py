"""SRU++ against the loop. The package that has it, sru 3.0.0.dev6, cannot be installed beside 2.6."""

import math

import pytest
import torch
from support.layer_loops import BATCH, STEPS, perturbed, srupp_loop, weights_of
from support.nesting import assert_close, assert_same_derivatives, fused, randn, score
from torch.func import hessian, jacfwd, jacrev
from torch.nn.utils.rnn import pack_padded_sequence

from anyorder import nn

INPUT, HIDDEN, PROJECTION, MEMORY = 6, 3, 4, 2
LENGTHS = [2, 5, 1]
MASK_PAD = torch.arange(STEPS)[:, None] >= torch.tensor(LENGTHS)
MEMORY_PAD = torch.tensor([[True, False, False], [False, False, False]])
CAUSAL = torch.full((STEPS, MEMORY + STEPS), -math.inf, dtype=torch.float64).triu(MEMORY + 1)


def make(**options):
    return perturbed(nn.SRUpp(INPUT, HIDDEN, PROJECTION, **options, dtype=torch.float64))


def memories(layer):
    return [randn(MEMORY, BATCH, cell.input_size) for cell in layer.rnn_lst]


def test_third_order():
    layer, x = make(num_layers=1, num_heads=2), randn(STEPS, BATCH, INPUT)
    weights = weights_of(layer)
    assert_same_derivatives(
        lambda: layer(x)[:2], [x, weights], lambda: srupp_loop(layer, weights, x), order=3
    )


@pytest.mark.parametrize("transform", [hessian, lambda f: jacrev(jacfwd(f)), lambda f: jacfwd(jacfwd(f))])
def test_forward_mode_through_attention(transform):
    layer, x = make(num_layers=1), randn(2, 1, INPUT).detach()
    actual = fused(transform(lambda x: score(layer(x)[0])), x)
    assert_close(actual, hessian(lambda x: score(srupp_loop(layer, weights_of(layer), x)[0]))(x))


@pytest.mark.parametrize(
    "options",
    [
        {"num_heads": 2, "bidirectional": True, "rescale": True},
        {"attention_every_n_layers": 2, "layer_norm": True, "proj_input_to_hidden_first": True},
        {"attention_last_n_layers": 1, "layer_norm": True, "normalize_after": True, "attn_layer_norm": False},
    ],
)
def test_masks_and_memory(options):
    layer = make(**options)
    x, c0, memory = randn(STEPS, BATCH, INPUT), randn(2, BATCH, layer.output_size), memories(layer)
    arguments = (x, c0, MASK_PAD, CAUSAL, memory, MEMORY_PAD)
    assert_same_derivatives(
        lambda: layer(*arguments)[:2],
        [x, c0, memory, weights_of(layer)],
        lambda: srupp_loop(layer, weights_of(layer), *arguments),
    )


def test_saved_inputs_as_memory_continue_a_causal_sequence():
    layer, x = make(), randn(MEMORY + STEPS, BATCH, INPUT)
    causal = torch.full((len(x), len(x)), -1e4).triu(1)
    _, c, saved = layer(x[:MEMORY], attn_mask=causal[:MEMORY, :MEMORY])
    assert saved["saved_inputs"][1].requires_grad
    rest = layer(x[MEMORY:], c, attn_mask=causal[MEMORY:], memory=saved["saved_inputs"])[0]
    assert_close(rest, layer(x, attn_mask=causal)[0][MEMORY:])


def test_nan_in_padding_and_an_empty_row():
    layer, lengths = make(), [2, 5, 0]
    x = randn(STEPS, BATCH, INPUT)
    padding = torch.arange(STEPS)[:, None] >= torch.tensor(lengths)
    poisoned = x.detach().masked_fill(padding[..., None], torch.nan).requires_grad_()
    weights = weights_of(layer)
    assert_same_derivatives(
        lambda: layer(poisoned, lengths=lengths)[0][:, :2],
        [poisoned, weights],
        lambda: srupp_loop(layer, weights, x[:, :2], None, padding[:, :2])[0],
        [x, weights],
    )


def test_packed_and_batch_first_input():
    layer, x = make(), randn(STEPS, BATCH, INPUT)
    memory = memories(layer)
    y, c, saved = layer(x, None, MASK_PAD, CAUSAL, memory, MEMORY_PAD)

    def pack(tensor):
        return pack_padded_sequence(tensor, LENGTHS, enforce_sorted=False)

    assert_close(layer(pack(x), None, None, CAUSAL, memory, MEMORY_PAD)[:2], (pack(y), c))
    layer.batch_first = True
    swapped = layer(
        x.transpose(0, 1), None, MASK_PAD.T, CAUSAL, [m.transpose(0, 1) for m in memory], MEMORY_PAD.T
    )
    assert_close(swapped, (y.transpose(0, 1), c, [own.transpose(0, 1) for own in saved["saved_inputs"]]))


@pytest.mark.parametrize("option", ["dropout", "attn_dropout"])
def test_dropout_acts_only_in_training(option):
    layer, x = make(num_layers=1, **{option: 0.5}), randn(STEPS, BATCH, INPUT)
    assert not torch.equal(layer(x)[0], layer(x)[0])
    assert_close(layer.eval()(x)[:2], srupp_loop(layer, weights_of(layer), x))


def test_checkpoint_layout_and_first_values():
    layer = nn.SRUpp(5, 3, 4, attention_every_n_layers=2, layer_norm=True, dropout=0.75)
    gates = {"weight_c": (6,), "bias": (6,), "scale_x": (1,)}
    norms = [{"layer_norm.weight": (width,), "layer_norm.bias": (width,)} for width in (5, 3, 4)]
    transforms = [
        {"linear1.weight": (4, 5), "linear2.weight": (12, 4)},
        {"alpha": (1,), "linear1.weight": (4, 3), "linear2.weight": (8, 4), "linear3.weight": (9, 4)},
    ]
    expected = []
    for depth, transform in enumerate(transforms):
        inner = {f"transform_module.{name}": shape for name, shape in {**transform, **norms[2]}.items()}
        expected += [
            (f"rnn_lst.{depth}.{name}", shape) for name, shape in {**gates, **inner, **norms[depth]}.items()
        ]
    assert [(name, tensor.shape) for name, tensor in layer.state_dict().items()] == expected
    top = layer[1]
    assert top.bias.tolist() == [0, 0, 0, -2, -2, -2]
    assert top.transform_module.alpha == 0
    assert 0.4 < top.transform_module.linear3.weight.abs().max() / math.sqrt(6 / (9 + 4)) <= 0.5


@pytest.mark.parametrize("projection_size", [0, 2])
def test_a_cell_with_the_default_transform_is_an_sru_cell(projection_size):
    cell = nn.SRUppCell(INPUT, HIDDEN, projection_size=projection_size, dtype=torch.float64)
    plain = nn.SRUCell(INPUT, HIDDEN, n_proj=projection_size, rescale=False, dtype=torch.float64)
    matrices = [weight.T for weight in cell.transform_module.parameters()]
    plain.load_state_dict(
        {**cell.state_dict(), "weight_proj": matrices[0], "weight": matrices[-1]}, strict=False
    )
    x = randn(STEPS, BATCH, INPUT)
    assert_close(cell(x), plain(x))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"attn_mask": CAUSAL}, r"attn_mask.*\(5, 5\).*\(5, 7\)"),
        ({"attn_mask": torch.eye(STEPS, dtype=torch.bool)}, "attn_mask.*booleans"),
        ({"memory": [None]}, "memory.*list of 2.*1"),
        ({"memory": [None, randn(2, BATCH, INPUT)]}, r"memory.*\(2, 3, 3\).*\(2, 3, 6\)"),
        (
            {"memory": [randn(2, BATCH, INPUT), None], "memory_mask_pad": MASK_PAD},
            r"memory_mask_pad.*\(2, 3\)",
        ),
    ],
)
def test_bad_input(keywords, message):
    with pytest.raises(ValueError, match=message):
        make()(randn(STEPS, BATCH, INPUT), **keywords)


def test_bad_construction():
    with pytest.raises(ValueError, match=r"proj_size.*num_heads, 3, got 4"):
        make(num_heads=3)
    with pytest.raises(ValueError, match="got both"):
        make(attention_every_n_layers=2, attention_last_n_layers=1)
