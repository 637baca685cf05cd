"""Opacus's per-sample gradients against one backward for each sample, and its training against DPLSTM's."""

import copy
import pickle

import pytest
import torch
from opacus import GradSampleModule, PrivacyEngine
from opacus.validators import ModuleValidator
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader, TensorDataset

import anyorder
from anyorder.bench._integrations import private_step
from anyorder.bench._problems import Problem, Shape

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook is firing", "ignore:Secure RNG turned off")

STEPS, BATCH, WIDTH = 5, 3, 6
LENGTHS = [2, 5, 1]
DEEP = {"num_layers": 2, "bidirectional": True}


def pair(kind, dtype=torch.float64, **options):
    """Our layer, and a stock one with the same weights."""
    stock = getattr(torch.nn, kind)(WIDTH, WIDTH, dtype=dtype, **options)
    ours = getattr(anyorder.nn, kind)(WIDTH, WIDTH, dtype=dtype, **options)
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def total(results):
    """A sum over samples, to which padding adds nothing."""
    output, state = results
    output = pad_packed_sequence(output)[0] if isinstance(output, PackedSequence) else output
    return sum(tensor.sin().sum() for tensor in (output, *tree_leaves(state)))


def assert_grad_samples(ours, stock, loss_of_row):
    trained = [parameter for parameter in stock.parameters() if parameter.requires_grad]
    rows = [torch.autograd.grad(loss_of_row(row), trained, materialize_grads=True) for row in range(BATCH)]
    found = [parameter.grad_sample for parameter in ours.parameters() if parameter.requires_grad]
    assert_close(found, [torch.stack(by_row) for by_row in zip(*rows, strict=True)])


@pytest.mark.parametrize("padding", ["lengths", "packed"])
@pytest.mark.parametrize(
    ("kind", "options"), [("LSTM", {**DEEP, "proj_size": 3}), ("GRU", {"bidirectional": True})]
)
def test_rows_of_different_lengths_from_given_states(kind, options, padding):
    ours, stock = pair(kind, **options)
    x = torch.randn(STEPS, BATCH, WIDTH, dtype=torch.float64)
    hx = tree_map(torch.randn_like, stock(x)[1])
    for row, length in enumerate(LENGTHS):
        x[length:, row] = torch.nan
    private = GradSampleModule(ours, batch_first=False, loss_reduction="sum")
    if padding == "packed":
        total(private(pack_padded_sequence(x, LENGTHS, enforce_sorted=False), hx)).backward()
    else:
        total(private(x, hx, lengths=LENGTHS)).backward()
    assert_grad_samples(
        ours, stock, lambda row: total(stock(x[: LENGTHS[row], row], tree_map(lambda h: h[:, row], hx)))
    )


@pytest.mark.parametrize("force_functorch", [False, True])
@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_a_mean_loss_on_the_final_state_in_float32(kind, force_functorch):
    ours, stock = pair(kind, torch.float32, batch_first=True)
    x = torch.randn(BATCH, STEPS, WIDTH)
    private = GradSampleModule(ours, force_functorch=force_functorch)
    report = anyorder.explain(lambda: (tree_leaves(private(x)[1])[-1].square().sum() / BATCH).backward())
    assert {launch.backend for launch in report.launches} == {"cpu"}
    assert len(report.launches) == 4  # However many rows there are.
    assert_grad_samples(ours, stock, lambda row: tree_leaves(stock(x[row])[1])[-1].square().sum())


def test_dropout_and_resets_are_those_of_the_forward_pass():
    ours, _ = pair("GRU", torch.float32, num_layers=2, dropout=0.5)
    twin, x, reset = copy.deepcopy(ours), torch.randn(STEPS, BATCH, WIDTH), torch.rand(STEPS, BATCH) < 0.3

    def output(module):
        torch.manual_seed(1)
        return module(x, reset=reset, reset_state=torch.randn(2, BATCH, WIDTH))[0].relu_()

    output(GradSampleModule(ours, batch_first=False, loss_reduction="sum")).sum().backward()
    assert_grad_samples(ours, twin, lambda row: output(twin)[:, row].sum())


def test_a_layer_called_twice_with_tied_and_frozen_weights():
    ours, stock = pair("GRU", torch.float32)
    for layer in (ours, stock):
        layer.weight_hh_l0 = layer.weight_ih_l0
        layer.bias_hh_l0.requires_grad_(False)
    x = torch.randn(STEPS, BATCH, WIDTH)
    private = GradSampleModule(ours, batch_first=False, loss_reduction="sum")
    total(private(*private(x))).backward()
    assert_grad_samples(ours, stock, lambda row: total(stock(*stock(x[:, row]))))


@pytest.mark.parametrize("kind", ["GRUCell", "LSTMCell"])
def test_a_cell_in_a_loop(kind):
    ours, stock = pair(kind, torch.float32)
    x = torch.randn(STEPS, BATCH, WIDTH)

    def loss(cell, x):
        state = None
        for x_t in x:
            state = cell(x_t, state)
        return tree_leaves(state)[0].square().sum()

    loss(GradSampleModule(ours, loss_reduction="sum"), x).backward()
    assert_grad_samples(ours, stock, lambda row: loss(stock, x[:, row]))


def test_a_cell_under_recurrent_falls_back_to_a_loop():
    cells, x = pair("GRUCell", torch.float32), torch.randn(BATCH, STEPS, WIDTH)
    ours, twin = (anyorder.nn.Recurrent(lambda *_, c=c: c, WIDTH, WIDTH, batch_first=True) for c in cells)
    with pytest.warns(anyorder.FallbackWarning):
        total(GradSampleModule(ours, loss_reduction="sum")(x)).backward()
    assert_grad_samples(ours, twin, lambda row: total(twin(x[row : row + 1])))


class Classifier(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.embedding = torch.nn.Embedding(10, WIDTH)
        self.layer = layer
        self.head = torch.nn.Linear(WIDTH, 2)

    def forward(self, tokens):
        return self.head(self.layer(self.embedding(tokens))[0][:, -1])


def train_privately(model, mode, noise, poisson_sampling):
    """Returns the size of each batch. The seed fixes the batches."""
    torch.manual_seed(2)
    tokens = torch.randint(10, (16, STEPS))
    *private, loader = PrivacyEngine(accountant="rdp").make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1.0),
        data_loader=DataLoader(
            TensorDataset(tokens, tokens[:, -2] % 2), batch_size=1 if poisson_sampling else 4
        ),
        criterion=torch.nn.CrossEntropyLoss(),
        noise_multiplier=noise,
        max_grad_norm=0.5,
        grad_sample_mode=mode,
        poisson_sampling=poisson_sampling,
    )
    model, optimizer, criterion = private if mode == "ghost" else (*private, torch.nn.CrossEntropyLoss())
    sizes = []
    for x, labels in loader:
        optimizer.zero_grad()
        criterion(model(x), labels).backward()
        optimizer.step()
        sizes.append(len(x))
    return sizes


@pytest.mark.parametrize("mode", ["hooks", "ghost"])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_private_training_equals_that_of_opacus_s_own_layer(kind, mode):
    stock = Classifier(getattr(torch.nn, kind)(WIDTH, WIDTH, batch_first=True))
    ours, theirs = ModuleValidator.fix(anyorder.convert(copy.deepcopy(stock))), ModuleValidator.fix(stock)
    assert type(ours.layer) is getattr(anyorder.nn, kind)
    assert type(theirs.layer).__name__ == f"DP{kind}"
    for model in (ours, theirs):
        # The two order their parameters differently, so each would get other noise.
        train_privately(model, mode, noise=0.0, poisson_sampling=False)
    assert_close(dict(ours.named_parameters()), dict(theirs.named_parameters()))
    assert not torch.allclose(ours.layer.weight_hh_l0, stock.layer.weight_hh_l0, atol=1e-3)


def test_poisson_sampling_with_empty_batches():
    model = Classifier(anyorder.nn.LSTM(WIDTH, WIDTH, batch_first=True))
    assert 0 in train_privately(model, "hooks", noise=1.0, poisson_sampling=True)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_hooks_can_be_paused_copied_and_removed():
    ours, stock = pair("LSTM", torch.float32)
    x, seen = torch.randn(STEPS, BATCH, WIDTH), []
    private = GradSampleModule(ours, batch_first=False, loss_reduction="sum")
    private.disable_hooks()
    total(private(x)).backward()
    private.enable_hooks()
    total(private.eval()(x)).backward()
    assert all(parameter.grad_sample is None for parameter in ours.parameters())

    duplicate = pickle.loads(pickle.dumps(private.train()))
    total(duplicate(x)).backward()
    assert_grad_samples(duplicate, stock, lambda row: total(stock(x[:, row])))

    assert b"anyorder.nn._" not in pickle.dumps(private.to_standard_module())
    ours.register_forward_hook(lambda *_: seen.append("a user's own hook"))
    total(ours(x)).backward()
    assert seen == ["a user's own hook"]
    assert not any(hasattr(parameter, "grad_sample") for parameter in ours.parameters())


def test_what_cannot_be_followed_is_refused():
    x = torch.randn(BATCH, STEPS, WIDTH)
    private = GradSampleModule(anyorder.nn.GRU(WIDTH, WIDTH, batch_first=True))
    with pytest.raises(RuntimeError, match="create_graph=True"):
        anyorder.r1_penalty(lambda x: private(x)[0], x)
    normalised = torch.nn.utils.parametrizations.weight_norm(anyorder.nn.GRU(WIDTH, WIDTH), "weight_hh_l0")
    with pytest.raises(NotImplementedError, match="weight_hh: under Opacus, expected a plain parameter"):
        GradSampleModule(normalised)(x)


def test_both_sides_of_the_benchmark_clip_the_same_gradients():
    problem = Problem("LSTM", Shape(STEPS, BATCH, WIDTH, WIDTH), "train")
    assert_close(private_step(problem, ours=True)(), private_step(problem, ours=False)())
