"""torch.export, and the other tools that record PyTorch's operators."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.capturing import MODELS, Calls, assert_same_as_eager, model, reflected, sequence, tensors_in
from support.layer_kinds import WIDTH
from torch._subclasses import FakeTensorMode
from torch.export import Dim, export
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import anyorder
from anyorder import FallbackWarning
from anyorder._ir.text import FORMAT_VERSION, with_checksum

FREE = ({0: Dim("T", min=2), 1: Dim("B", min=2)},)
OPERATOR = torch.ops.anyorder.scan.default
# Written by release 0.1.0. Never write it again: every later release must open this very file.
STORED = Path(__file__).parent / "stored_by_0.1.0.pt2"


def exported(module, **options):
    return export(module, (sequence(4, 3).detach(),), dynamic_shapes=FREE, **options)


def scans_in(program):
    return [node for node in program.graph.nodes if node.target is OPERATOR]


@pytest.mark.parametrize(
    ("name", "strict"), [*[(name, False) for name in MODELS], ("masked LSTM", True), ("sizes_and_rows", True)]
)
def test_time_and_batch_stay_free_and_the_program_is_differentiable(name, strict):
    module = model(name)
    loaded = exported(module, strict=strict).module()
    kept = dict(loaded.named_parameters())  # A strict export drops unused modules.
    weights = [kept.get(name, weight) for name, weight in module.named_parameters()]
    assert_same_as_eager(loaded, module, sequence(7, WIDTH), weights)


def test_one_step_and_one_row_need_no_special_case():
    module = model("LSTM")
    program = export(module, (sequence(4, 3).detach(),), dynamic_shapes=({0: Dim("T"), 1: Dim("B")},))
    assert_close(program.module()(sequence(1, 1)), module(sequence(1, 1)))


def test_decompositions_keep_one_operator_with_nothing_saved():
    module = model("LSTM")
    program = exported(module).run_decompositions()
    (node,) = scans_in(program)
    assert node.args[0].startswith(f"anyorder-scan {FORMAT_VERSION}")
    assert len(node.meta["val"]) == 3
    assert_close(program.module()(sequence(7, 2)), module(sequence(7, 2)))


@pytest.mark.parametrize("name", ["GRU", "MinGRU"])
def test_a_program_can_be_compiled(name):
    module, x = model(name), sequence(7, 2)
    assert_close(torch.compile(exported(module).module(), backend="eager", fullgraph=True)(x), module(x))


def test_a_program_has_every_order_and_mode():
    module, x = model("RNN"), sequence(3, 2).detach()

    def derivatives(layer):
        def score(x):
            return layer(x)[0].sin().sum()

        jacfwd = torch.func.jacfwd
        penalty = anyorder.r1_penalty(score, x, batch_dim=1)
        mapped = torch.vmap(score)(torch.stack([x, -x]))
        return (
            jacfwd(jacfwd(score))(x),
            torch.func.hessian(score)(x),
            mapped,
            torch.autograd.grad(penalty, list(layer.parameters())),
        )

    assert_close(derivatives(export(module, (x,)).module()), derivatives(module))


def test_a_program_obeys_recompute():
    loaded = exported(model("RNN")).module()
    with anyorder.recompute(2):
        assert [launch.saved for launch in anyorder.explain(loaded, sequence(6, 2)).launches] == [()] * 3


def test_a_saved_program_runs_in_a_new_process(tmp_path):
    module, x = (
        torch.nn.Sequential(Calls(lambda m, x: m.sru(anyorder.cumprod(x, 0))[0]), model("reflected")),
        sequence(9, 5),
    )
    module[0].sru = model("SRU")
    torch.export.save(exported(module), tmp_path / "model.pt2")
    y = module(x)[1]
    torch.save((x, y, torch.autograd.grad(y.sum(), x)), tmp_path / "expected.pt")
    script = """if True:
        import sys, torch, anyorder
        assert "torch._dynamo" not in sys.modules
        x, *expected = torch.load("expected.pt")
        y = torch.export.load("model.pt2").module()(x)[1]
        torch.testing.assert_close([y, torch.autograd.grad(y.sum(), x)], expected)
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_the_first_releases_program_still_opens():
    """It holds a bidirectional GRU, whose output passes through an exclusive running product."""
    loaded, stock = torch.export.load(STORED).module(), torch.nn.GRU(WIDTH, 2, bidirectional=True)
    stock.load_state_dict({name.removeprefix("gru."): w for name, w in loaded.state_dict().items()})
    x = sequence(7, 5)
    y = stock(x)[0]
    expected, actual = torch.cat([torch.ones_like(y[..., :1]), y[..., :-1].cumprod(-1)], -1), loaded(x)
    assert_close(actual, expected)
    assert_close(*[torch.autograd.grad(result.sum(), x) for result in (actual, expected)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace("tanh", "exp"), "damaged"),
        (
            lambda text: with_checksum(text.rpartition("\n")[0].replace("scan 2", "scan 3")),
            "upgrade anyorder",
        ),
    ],
)
def test_a_damaged_or_newer_program_is_refused(change, message):
    loaded = exported(model("RNN")).module()
    (node,) = scans_in(loaded)
    node.update_arg(0, change(node.args[0]))
    loaded.recompile()
    with pytest.raises(ValueError, match=message):
        loaded(sequence(4, 3))


def test_a_step_with_side_effects_is_unrolled():
    seen, x = [], torch.ones(4, 3, WIDTH)

    def counting(h, x):
        seen.append(None)
        return h + len(seen), None

    with pytest.warns(FallbackWarning, match="appends to a list"):
        program = export(Calls(lambda m, x: anyorder.scan(counting, x[0], x)[0]), (x,))
    assert program.module()(x).eq(11).all()
    module = Calls(lambda m, x: anyorder.scan(lambda h, x: (h + m.count.add_(1), None), x[0], x)[0])
    module.register_buffer("count", torch.zeros(()))
    with pytest.warns(FallbackWarning, match="outside itself"):
        program = export(module, (x,))
    assert program.module()(x).eq(11).all()


@pytest.mark.parametrize("name", ["masked MinGRU", "LSTM", "exact_scans"])
def test_make_fx_records_the_kernels_and_their_derivatives(name):
    module = model(name)

    def slope(x):
        return torch.autograd.grad(tensors_in(module(x))[0].sin().sum(), x)

    x = sequence(4, 3)
    assert_close(make_fx(slope)(x)(other := (x * 2).detach().requires_grad_()), slope(other))


def test_linearize():
    layer, x = model("GRU").requires_grad_(False), sequence(4, 3).detach()
    _, linear = torch.func.linearize(lambda x: layer(x)[0], x)
    assert_close(linear(x.cos()), torch.func.jvp(lambda x: layer(x)[0], (x,), (x.cos(),))[1])


def test_fake_tensors_run_no_kernel():
    def shape_of_gradient():
        x = torch.empty(1000, 3, WIDTH, requires_grad=True)
        return torch.autograd.grad(reflected(Calls(None), anyorder.nn.GRU(WIDTH, WIDTH)(x)[0])[0].sum(), x)[
            0
        ].shape

    with FakeTensorMode():
        report = anyorder.explain(shape_of_gradient)
    assert (report.result, report.launches) == ((1000, 3, WIDTH), ())


@pytest.mark.parametrize("backend", ["cpu", "eager"])
@pytest.mark.parametrize("dim", [0, 1])
def test_the_operator_passes_opcheck(backend, dim):
    x = torch.randn(5, 4)
    (node,) = scans_in(make_fx(lambda x: anyorder.cumprod(x, 0))(x))
    steps = x.movedim(dim, 0).requires_grad_()
    with anyorder.backend(backend):
        torch.library.opcheck(OPERATOR, (node.args[0], [None, steps], list(steps.shape)))
