"""TorchScript and fx take models that hold our layers, at other sizes than the example's."""

import copy
import subprocess
import sys

import pytest
import torch
from support.layer_kinds import KINDS, WIDTH
from support.layer_loops import perturbed
from support.machine import needs_torchscript
from support.nesting import assert_close, derivatives, fused, randn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import anyorder
from anyorder import nn

pytestmark = [
    needs_torchscript,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*torch.jit.*deprecated"),
    pytest.mark.filterwarnings(
        "ignore::torch.jit.TracerWarning:torch.nn.modules.rnn", "ignore:The .grad attribute"
    ),
]


class Holder(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.sin())


class FirstStep(Holder):
    def forward(self, x):
        return self.layer(x[0])


class Packing(Holder):
    def forward(self, x, lengths):
        output, state = self.layer(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(output)[0], state


class GivesV(torch.nn.Linear):
    def forward(self, x):
        y = torch.nn.functional.linear(x, self.weight, self.bias)
        return y[..., : 3 * 6], y[..., 3 * 6 :]


LAYERS = {
    "RNN": lambda: nn.RNN(WIDTH, 5, nonlinearity="relu", bias=False),
    "GRU": lambda: nn.GRU(WIDTH, 5, 2, batch_first=True),
    "LSTM": lambda: nn.LSTM(WIDTH, 5, bidirectional=True, proj_size=2),
    **{kind: KINDS[kind] for kind in ("RNNCell", "GRUCell", "LSTMCell", "SRU", "SRUCell")},
}
SRUS = {
    "two directions": {"bidirectional": True, "nn_rnn_compatible_return": True, "rescale": True},
    "projected": {"projection_size": 2, "use_tanh": True, "layer_norm": True, "batch_first": True},
    "normalised after": {"layer_norm": True, "normalize_after": True, "proj_input_to_hidden_first": True},
    "no skip term": {"has_skip_term": False, "v1": True, "dropout": 0.3},
    "own U and V": {"hidden_size": 3, "bidirectional": True, "custom_m": GivesV(WIDTH, 5 * WIDTH)},
}
TOOLS = {
    "script": lambda model, *example: torch.jit.script(model),
    "trace": lambda model, *example: torch.jit.trace(model, example),
    "fx": lambda model, *example: torch.fx.symbolic_trace(model),
}


def held(kind, kinds=LAYERS):
    layer = perturbed(kinds[kind]().double())
    return (FirstStep if isinstance(layer, torch.nn.RNNCellBase) else Holder)(layer)


def assert_agree(made, model, *args):
    wanted = [args[0], *[parameter for parameter in model.parameters() if parameter.requires_grad]]
    with anyorder.backend("eager"):
        assert_close(derivatives(made(*args), wanted, 1), derivatives(model(*args), wanted, 1))


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("kind", LAYERS)
def test_values_and_gradients_at_other_sizes(kind, tool):
    model = held(kind)
    before = [(module, type(module), set(vars(module))) for module in model.layer.modules()]
    made = TOOLS[tool](model, randn(4, 3, WIDTH))
    assert [(module, type(module), set(vars(module))) for module in model.layer.modules()] == before
    assert_agree(made, model, randn(7, 2, WIDTH))


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("tool", ["script", "trace"])
@pytest.mark.parametrize("name", SRUS)
def test_sru_with_its_options_a_state_and_padding(name, tool):
    layer = perturbed(nn.SRU(WIDTH, **{"hidden_size": 4, **copy.deepcopy(SRUS[name])}).double()).eval()

    def arguments(*sizes):
        x, padding = randn(*sizes, WIDTH), torch.rand(sizes) < 0.3
        with anyorder.backend("eager"):
            return x.masked_fill(padding[..., None], torch.nan), layer(x)[1].detach(), padding

    assert_agree(TOOLS[tool](layer, *arguments(4, 3)), layer, *arguments(6, 2))


def test_a_scripted_sru_follows_its_mode_and_checks_its_state():
    layer, x = nn.SRU(WIDTH, WIDTH, dropout=0.5, rnn_dropout=0.5).double(), randn(5, 4, WIDTH)
    scripted, results = torch.jit.script(layer), []
    for module in (scripted, layer):
        torch.manual_seed(1)
        with anyorder.backend("eager"):
            results.append(module(x))
    assert_close(*results)
    assert_agree(scripted.eval(), layer.eval(), x)
    with pytest.raises(torch.jit.Error, match=r"c0: expected shape \[2, 4, 6\], got \[2, 1, 6\]"):
        scripted(x, x.new_zeros(2, 1, WIDTH))


@pytest.mark.parametrize(("kind", "tool"), [("LSTM", "script"), ("LSTM", "trace"), ("SRU", "trace")])
def test_a_fused_model_with_packed_input(kind, tool):
    model = anyorder.fuse(Packing(getattr(nn, kind)(WIDTH, 5, bidirectional=True, batch_first=True).double()))
    made = TOOLS[tool](model, randn(4, 3, WIDTH), torch.tensor([2, 4, 1]))
    assert_agree(made, model, randn(6, 4, WIDTH), torch.tensor([3, 1, 6, 5]))


@pytest.mark.parametrize("base", [nn.GRU, nn.SRU, torch.nn.GRU])
def test_a_subclass_keeps_the_methods_that_it_adds(base):
    class WithStart(base):
        def start(self, batch: int):
            return torch.ones(self.num_layers, batch, self.hidden_size, dtype=torch.float64)

    class Starting(Holder):
        def forward(self, x):
            return self.layer(x, self.layer.start(x.size(1)))

    model = anyorder.convert(Starting(WithStart(WIDTH, 5).double()))
    assert_agree(torch.jit.script(model), model, randn(4, 3, WIDTH))


def test_the_other_ways_into_the_compiler():
    class Exporting(Holder):
        @torch.jit.export
        def last(self, x):
            return self.layer(x)[1]

    class Scripted(torch.jit.ScriptModule):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        @torch.jit.script_method
        def forward(self, x):
            return self.layer(x.sin())

    model, x = Exporting(nn.SRU(WIDTH, 5).double()), randn(4, 3, WIDTH)
    assert_agree(torch.jit.trace(model, x[:2].detach()), model, x)
    assert_agree(Scripted(model.layer), model, x)


@pytest.mark.filterwarnings("ignore:::sru")
def test_a_converted_sru(sru):
    layer, x = anyorder.convert(sru.SRU(WIDTH, 4, layer_norm=True).double()), randn(4, 3, WIDTH)
    assert_agree(torch.jit.script(layer), layer, x)


def test_saved_models_load_without_anyorder(tmp_path):
    x, expected = randn(7, 2, WIDTH), {}
    for kind in ("LSTM", "SRU"):
        model = held(kind)
        for tool in ("script", "trace"):
            TOOLS[tool](model, randn(4, 3, WIDTH)).save(tmp_path / f"{kind}-{tool}")
            with anyorder.backend("eager"):
                expected[f"{kind}-{tool}"] = model(x)
    torch.save((x, expected), tmp_path / "results")
    script = """
import sys, torch
x, expected = torch.load("results")
for name, result in expected.items():
    torch.testing.assert_close(torch.jit.load(name)(x), result)
print(len(expected), "anyorder" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "4 False\n"


def test_under_fx_every_layer_is_a_leaf_that_stays_fused_and_runs_its_hooks_once():
    for kind in KINDS:
        nodes = torch.fx.symbolic_trace(held(kind, KINDS)).graph.nodes
        assert [node.target for node in nodes if node.op == "call_module"] == ["layer"]
    model, calls = held("GRU", KINDS), []
    model.layer.register_forward_hook(lambda *_: calls.append(1))
    fused(torch.fx.symbolic_trace(model), randn(4, 3, WIDTH))
    assert calls == [1]


@pytest.mark.parametrize("tool", ["script", "trace"])
@pytest.mark.parametrize("kind", sorted(set(KINDS) - set(LAYERS)))
def test_the_other_layers_are_refused_by_name(kind, tool):
    with pytest.raises(RuntimeError, match=rf"not support TorchScript for {kind},.*torch\.export"):
        TOOLS[tool](held(kind, KINDS), randn(4, 3, WIDTH))


@pytest.mark.parametrize("kind", ["LSTM", "SRU"])
def test_tracing_refuses_lengths(kind):
    class WithLengths(Holder):
        def forward(self, x):
            return self.layer(x, lengths=[1, 2, 3])

    with pytest.raises(RuntimeError, match=f"TorchScript for {kind} with lengths="):
        torch.jit.trace(WithLengths(KINDS[kind]()), torch.randn(4, 3, WIDTH))


def test_a_subclass_is_never_taken_for_its_base():
    class Doubled(nn.GRU):
        def forward(self, x):
            return super().forward(2 * x)

    class OwnU(nn.SRUCell):
        def compute_U(self, input):
            return 2 * super().compute_U(input)

    model, x = Holder(Doubled(WIDTH, 5).double()), randn(4, 3, WIDTH)
    assert_agree(torch.jit.trace(model, x[:2]), model, x)
    with pytest.raises(RuntimeError, match="TorchScript for Doubled, which has its own forward"):
        torch.jit.script(model)
    for tool in ("script", "trace"):
        with pytest.raises(RuntimeError, match="TorchScript for OwnU, which overrides"):
            TOOLS[tool](OwnU(WIDTH, WIDTH).double(), x)


@pytest.mark.parametrize("tool", ["script", "trace"])
def test_functions_are_refused_by_name(tool):
    def products(x):
        return anyorder.cumprod(x, 0)

    def sums(x):
        return anyorder.scan(torch.add, x, x)

    for name, function in {"cumprod": products, "scan": sums}.items():
        with pytest.raises(RuntimeError, match=f"not support TorchScript for {name},"):
            TOOLS[tool](function, torch.ones(2, 2))
