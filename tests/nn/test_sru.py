"""SRU against the loop, against finite differences and against the `sru` package."""

import copy
import inspect

import pytest
import torch
from support.layer_loops import BATCH, HIDDEN, INPUT, STEPS, perturbed, sru_loop, weights_of
from support.nesting import as_double, assert_close, assert_same_derivatives, fused, randn
from torch.nn.utils.rnn import pack_padded_sequence

import anyorder
from anyorder import nn

pytestmark = pytest.mark.filterwarnings("ignore:::sru")

MASK_PAD = torch.tensor(
    [[1, 0, 1], [0, 0, 1], [1, 0, 1], [0, 0, 1], [0, 1, 1]]
)  # Any pattern, and an empty row.


class WithV(torch.nn.Linear):
    def __init__(self, width, parts):
        super().__init__(width, (parts + 2) * width)

    def forward(self, x):
        result = super().forward(x)
        return result[..., : -2 * self.in_features].contiguous(), result[..., -2 * self.in_features :]


# With an input of 6 and a hidden size of 3, the first layer has 4 matrices one way and 3 both ways.
OPTIONS = [
    {},
    {"bidirectional": True, "rescale": True, "highway_bias": -1.0, "dropout": 0.3},
    {"projection_size": 2, "use_tanh": True, "rnn_dropout": 0.3, "rescale": True, "num_layers": 1},
    {"layer_norm": True, "proj_input_to_hidden_first": True, "weight_c_init": 0.3},
    {"layer_norm": True, "normalize_after": True, "has_skip_term": False, "v1": True, "num_layers": 1},
    {"custom_m": [torch.nn.Linear(6, 12)], "num_layers": 1, "rnn_dropout": 0.3},
    {"custom_m": WithV(6, 3), "bidirectional": True, "nn_rnn_compatible_return": True},
]


@pytest.mark.parametrize(("dtype", "order"), [(torch.float64, 4), (torch.float32, 3)])
@pytest.mark.parametrize("width", [INPUT, HIDDEN], ids=["4 matrices", "3 matrices"])
def test_every_order(width, dtype, order):
    layer = perturbed(nn.SRU(width, HIDDEN, 1, dtype=dtype))
    x, c0 = randn(STEPS, BATCH, width, dtype=dtype), randn(1, BATCH, HIDDEN, dtype=dtype)
    x64, c64, *weights = as_double([x, c0, weights_of(layer)])
    assert_same_derivatives(
        lambda: layer(x, c0),
        [x, c0, weights_of(layer)],
        lambda: sru_loop(layer, dict(zip(weights_of(layer), weights, strict=True)), x64, c64),
        [x64, c64, weights],
        order,
    )


@pytest.mark.parametrize("normalize_after", [False, True])
def test_third_order_through_layer_norm(normalize_after):
    layer = perturbed(nn.SRU(6, 3, 1, layer_norm=True, normalize_after=normalize_after, dtype=torch.float64))
    x, weights = randn(STEPS, BATCH, 6), weights_of(layer)
    assert_same_derivatives(lambda: layer(x), [x, weights], lambda: sru_loop(layer, weights, x), order=3)


@pytest.mark.parametrize(
    "width", [2, pytest.param(3, marks=pytest.mark.full_length)], ids=["4 matrices", "3 matrices"]
)
def test_finite_differences(width):
    cell = perturbed(nn.SRUCell(width, 3, dtype=torch.float64))
    assert cell.num_matrices == 6 - width

    def run(x, c0, *weights):
        return torch.func.functional_call(cell, dict(zip(weights_of(cell), weights, strict=True)), (x, c0))

    arguments = (randn(3, 2, width), randn(2, 3), *cell.parameters())
    with anyorder.backend("cpu"):
        assert torch.autograd.gradcheck(
            run, arguments, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True
        )
        assert torch.autograd.gradgradcheck(
            run, arguments, check_fwd_over_rev=True, check_batched_grad=True, fast_mode=True
        )


def test_a_critic_trains_under_a_gradient_penalty():
    layer, head = nn.SRU(1, 8), torch.nn.Linear(8, 1)
    optimizer = torch.optim.Adam([*layer.parameters(), *head.parameters()], 0.02)
    real, fake = torch.randn(6, 16, 1) + 1, torch.randn(6, 16, 1)

    def critic(x):
        return head(layer(x)[0]).mean(0)

    def step():
        gap = critic(real).mean() - critic(fake).mean()
        penalty = anyorder.gradient_penalty(critic, real, fake, batch_dim=1)
        optimizer.zero_grad()
        (10 * penalty - gap).backward()
        optimizer.step()
        return gap.item(), penalty.item()

    report = anyorder.explain(step)
    assert {(launch.backend, launch.order) for launch in report.launches} == {
        ("cpu", order) for order in (0, 1, 2)
    }
    gap, penalty = [step() for _ in range(60)][-1]
    assert gap > 1.5  # The two distributions are √6 apart.
    assert penalty < 0.1 < report.result[1]


@pytest.mark.parametrize("options", OPTIONS)
def test_matches_the_package(sru, options):
    layers = []
    for library in (nn, sru):
        torch.manual_seed(2)
        layers.append(library.SRU(6, 3, **copy.deepcopy(options)))
    ours, theirs = layers
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert list(weights_of(ours)) == list(weights_of(theirs))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    for layer in layers:
        torch.manual_seed(3)
        layer.reset_parameters()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())

    ours.double().load_state_dict(perturbed(theirs.double()).state_dict())
    x, c0 = randn(STEPS, BATCH, 6), randn(ours.num_layers, BATCH, ours.output_size)

    def run(layer):
        torch.manual_seed(4)
        return layer(x, c0, MASK_PAD)

    assert_same_derivatives(
        lambda: run(ours),
        [x, c0, weights_of(ours)],
        lambda: run(theirs),
        [x, c0, weights_of(theirs)],
        order=1,
    )


@pytest.mark.parametrize("name", ["SRU", "SRUCell"])
def test_has_the_packages_arguments_and_attributes(sru, name):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is not p.KEYWORD_ONLY]

    ours, theirs = getattr(nn, name), getattr(sru, name)
    assert positional(ours.__init__) == positional(theirs.__init__)
    assert positional(ours.forward) == positional(theirs.forward)
    expected = {key: value for key, value in vars(theirs(4, 3)).items() if not key.startswith("_")}
    assert {key: getattr(ours(4, 3), key) for key in expected} == expected


def test_packed_input_matches_the_package(sru):
    ours, theirs = nn.SRU(6, 3, dtype=torch.float64), sru.SRU(6, 3).double()
    theirs.load_state_dict(ours.state_dict())
    packed = pack_padded_sequence(randn(STEPS, BATCH, 6), [2, 5, 1], enforce_sorted=False)
    c0 = randn(2, BATCH, 3)
    assert_close(fused(ours, packed, c0), theirs(packed, c0))


@pytest.mark.parametrize("options", OPTIONS[3:])
def test_nan_in_padding_reaches_nothing(options):
    layer = perturbed(nn.SRU(6, 3, **copy.deepcopy(options), dtype=torch.float64)).eval()
    x = randn(STEPS, BATCH, 6)
    poisoned = x.detach().masked_fill(MASK_PAD[..., None] == 1, torch.nan).requires_grad_()
    assert_same_derivatives(
        lambda: layer(poisoned, None, MASK_PAD),
        [poisoned, weights_of(layer)],
        lambda: layer(x, None, MASK_PAD),
        [x, weights_of(layer)],
    )


def test_lengths_give_zeros_even_after_a_layer_norm():
    x = randn(STEPS, BATCH, 6)
    for module in (nn.SRU, nn.SRUCell):
        layer = perturbed(module(6, 3, layer_norm=True, normalize_after=True, dtype=torch.float64))
        y, _ = layer(x, lengths=[2, 5, 0])
        assert y.any(-1).sum(0).tolist() == [2, 5, 0]


def test_a_returned_state_can_be_passed_back():
    plain = nn.SRU(6, 3, bidirectional=True, dtype=torch.float64)
    compatible = nn.SRU(6, 3, bidirectional=True, nn_rnn_compatible_return=True, dtype=torch.float64)
    compatible.load_state_dict(plain.state_dict())
    x = randn(STEPS, BATCH, 6)
    state = compatible(x)[1]
    assert state.shape == (4, BATCH, 3)
    assert_close(compatible(x, state)[0], plain(x, plain(x)[1])[0])


@pytest.mark.parametrize("module", [nn.SRU, nn.SRUCell])
def test_batch_first(module):
    time_major, batch_major = module(6, 3).double(), module(6, 3, batch_first=True).double()
    batch_major.load_state_dict(time_major.state_dict())
    x = randn(STEPS, BATCH, 6)
    y, c = batch_major(x.transpose(0, 1), None, MASK_PAD.T)
    assert_close((y.transpose(0, 1), c), time_major(x, None, MASK_PAD))


def test_a_cell_takes_single_steps():
    cell, x = nn.SRUCell(6, 3, dtype=torch.float64), randn(STEPS, BATCH, 6)
    c, outputs = None, []
    for x_t, padded in zip(x, MASK_PAD, strict=True):
        h, c = cell(x_t, c, padded)
        outputs.append(h)
    assert_close((torch.stack(outputs), c), cell(x, None, MASK_PAD))


def test_a_subclass_may_override_how_u_is_computed():
    class Doubled(nn.SRUCell):
        def compute_U(self, input):
            return 2 * super().compute_U(input)

    doubled, plain = [cls(6, 3, n_proj=2, dtype=torch.float64) for cls in (Doubled, nn.SRUCell)]
    plain.load_state_dict({**doubled.state_dict(), "weight": 2 * doubled.weight})
    x = randn(STEPS, BATCH, 6)
    assert_close(fused(doubled, x), plain(x))


def test_half_precision_stays_half():
    layer, x = nn.SRU(6, 3, rescale=True, dtype=torch.bfloat16), torch.randn(STEPS, BATCH, 6).bfloat16()
    y, c = layer(x, None, MASK_PAD)
    assert y.dtype == c.dtype == torch.bfloat16
    torch.testing.assert_close(y.float(), layer.float()(x.float(), None, MASK_PAD)[0], atol=0.05, rtol=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([torch.zeros(3, 6)], r"input.*3-D.*\(3, 6\)"),
        ([torch.zeros(5, 3, 4)], "input.*6.*4"),
        ([torch.zeros(5, 3, 6).double()], "input.*float32.*float64"),
        ([torch.zeros(5, 3, 6), torch.zeros(3, 3)], r"c0.*\(2, 3, 3\).*\(3, 3\)"),
        ([torch.zeros(5, 3, 6), torch.zeros(2, 1, 3)], r"c0.*\(2, 3, 3\).*\(2, 1, 3\)"),
        ([torch.zeros(5, 3, 6), None, MASK_PAD.T], r"mask_pad.*\(5, 3\).*\(3, 5\)"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        nn.SRU(6, 3)(*arguments)


def test_bad_construction():
    with pytest.raises(ValueError, match=r"dropout.*1\.5"):
        nn.SRU(6, 3, dropout=1.5)
    with pytest.raises(ValueError, match=r"num_layers.*0"):
        nn.SRU(6, 3, 0)
    with pytest.raises(ValueError, match=r"custom_m.*2 layers, got 1"):
        nn.SRU(6, 3, custom_m=[torch.nn.Linear(6, 12)])
    with pytest.raises(TypeError, match=r"custom_m.*Module.*type"):
        nn.SRU(6, 3, custom_m=torch.nn.Linear)
    with pytest.raises(TypeError, match=r"projection_size.*integer.*\[1, 2\]"):
        nn.SRU(6, 3, projection_size=[1, 2])
    with pytest.warns(UserWarning, match="Identity has no reset_parameters"):
        cell = nn.SRUCell(6, 3, custom_m=torch.nn.Identity())
    with pytest.raises(ValueError, match=r"U with a last axis of 12.*\(5, 3, 6\)"):
        cell(torch.zeros(5, 3, 6))


@pytest.mark.parametrize("options", [{"dropout": False}, {"rnn_dropout": False}, {"projection_size": 0.0}])
def test_an_option_may_be_switched_off_as_the_package_allows(options):
    layer, plain, x = nn.SRU(6, 3, **options), nn.SRU(6, 3), torch.randn(4, 2, 6)
    plain.load_state_dict(layer.state_dict())
    assert_close(layer(x), plain(x))
