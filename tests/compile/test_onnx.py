"""Export to ONNX, run in ONNX Runtime at other sizes, against the layer itself or the plain loop."""

import functools
import io
import json
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from support.capturing import MODELS, Calls, model, sequence, tensors_in
from support.layer_kinds import WIDTH
from support.small_examples import small
from torch.export import Dim
from torch.testing import assert_close

import anyorder
from anyorder import nn
from anyorder._backends.onnx import program
from anyorder._ir.ops import Op
from anyorder.bench._examples import EXAMPLES, as_plain_loop

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "error:anyorder. the ONNX file takes only"
)

STEPS, BATCH = Dim("T"), Dim("B")
FREE = ({0: STEPS, 1: BATCH},)


def to_onnx(module, args, free, **options):
    module = module.eval() if isinstance(module, torch.nn.Module) else module
    return torch.onnx.export(module, args, dynamic_shapes=free, verbose=False, **options).model_proto


def exported(module, dtype=torch.float32):
    return to_onnx(module, (sequence(4, 3).detach().to(dtype),), FREE)


def assert_runtime_agrees(proto, expected, inputs, **tolerances):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    feeds = {port.name: x.detach().numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    assert_close([torch.from_numpy(y) for y in session.run(None, feeds)], tensors_in(expected), **tolerances)


def quickly(quick, names):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.full_length) for name in names]


def recurrent_operators(proto):
    return [node.op_type for node in proto.graph.node if node.op_type in ("RNN", "GRU", "LSTM")]


@pytest.mark.parametrize(
    ("kind", "options", "units"),
    [
        ("RNN", {}, 1),
        ("RNN", {"nonlinearity": "relu", "bias": False}, 1),
        ("GRU", {"num_layers": 2, "batch_first": True, "dropout": 0.5}, 2),
        pytest.param("LSTM", {"num_layers": 2, "bidirectional": True}, 4, marks=pytest.mark.full_length),
    ],
)
def test_layers_become_onnxs_own_operators(kind, options, units):
    layer = getattr(nn, kind)(WIDTH, 5, **options)
    proto = to_onnx(layer, (sequence(4, 3).detach(),), FREE)
    onnx.checker.check_model(proto, full_check=True)
    assert recurrent_operators(proto) == [kind] * units
    x = sequence(9, 2)
    assert_runtime_agrees(proto, layer(x), [x])


def test_an_lstm_in_both_directions_with_initial_states_and_lengths():
    layer = nn.LSTM(WIDTH, 5, bidirectional=True)

    def inputs(steps, lengths):
        batch = len(lengths)
        return (
            sequence(steps, batch).detach(),
            (torch.randn(2, batch, 5), torch.randn(2, batch, 5)),
            torch.tensor(lengths),
        )

    x, hx, lengths = inputs(4, [4, 2, 1])
    free = {"input": {0: STEPS, 1: BATCH}, "hx": ({1: BATCH}, {1: BATCH}), "lengths": {0: BATCH}}
    proto = to_onnx(layer, (x, hx), free, kwargs={"lengths": lengths})
    assert recurrent_operators(proto) == ["LSTM"] * 2
    x, hx, lengths = inputs(9, [3, 0, 8, 5])
    assert_runtime_agrees(proto, layer(x, hx, lengths=lengths), [x, *hx, lengths])


def test_a_cell_becomes_ordinary_operators():
    cell, x = nn.LSTMCell(WIDTH, 5), torch.randn(7, WIDTH)
    assert_runtime_agrees(to_onnx(cell, (x[:3],), ({0: BATCH},)), cell(x), [x])


@pytest.mark.filterwarnings(
    "ignore::UserWarning", "error::anyorder.FallbackWarning", "ignore::torch.jit.TracerWarning"
)
def test_the_older_exporter():
    layer, file, x = nn.GRU(WIDTH, 5).eval(), io.BytesIO(), sequence(9, 3)
    options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {0: "T"}}}
    torch.onnx.export(layer, (sequence(4, 3),), file, **options)
    proto = onnx.load_from_string(file.getvalue())
    assert recurrent_operators(proto) == ["GRU"]
    assert_runtime_agrees(proto, layer(x), [x])
    for name in ("SRU", "masked LSTM", "reflected", "exact_scans"):
        with pytest.raises(RuntimeError, match="Pass dynamo=True"):
            torch.onnx.export(model(name), (x,), io.BytesIO(), **options)


@pytest.mark.parametrize(
    "name", quickly({"masked LSTM", "masked SRU", "DNC", "modules_and_trees", "exact_scans"}, MODELS)
)
def test_any_scan_exports_with_time_and_batch_free(name):
    module = model(name)
    proto = exported(module)
    onnx.checker.check_model(proto, full_check=True)
    assert {opset.domain for opset in proto.opset_import} == {""}
    for x in (sequence(9, 2), sequence(2, 7)):
        assert_runtime_agrees(proto, module(x), [x], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", quickly({"decoder", "lru"}, EXAMPLES))
def test_the_example_recurrences(name):
    example = small(name)
    module, x = example.build()
    # The river has a weight for each row, and the others a number of steps of their own.
    axes = [0] if name in ("river", "decoder", "neural-ode") else [0, 1]
    proto = to_onnx(module, (x,), (dict.fromkeys(axes, Dim.DYNAMIC),))
    for sizes in ((11, 6), (2, 1)):
        x = example.draw((*sizes[: len(axes)], *example.shape[len(axes) :]))
        assert_runtime_agrees(proto, as_plain_loop(module, x), [x], rtol=1e-4, atol=1e-5)


def test_a_file_runs_where_there_is_only_onnx_runtime(tmp_path):
    layer, x = nn.LSTM(WIDTH, 5, proj_size=2).eval(), sequence(9, 2).detach()
    torch.onnx.export(layer, (x[:4],), tmp_path / "lstm.onnx", dynamic_shapes=({0: STEPS},), verbose=False)
    code = f"""
import sys
sys.modules["anyorder"] = sys.modules["torch"] = None
import onnxruntime
print(onnxruntime.InferenceSession("lstm.onnx").run(None, {{"input": {x.tolist()}}})[0].tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)
    stock = torch.nn.LSTM(WIDTH, 5, proj_size=2)
    stock.load_state_dict(layer.state_dict())
    assert_close(torch.tensor(json.loads(printed)), stock(x)[0])


def test_float64_keeps_its_digits():
    """The exporter likes to round numbers to float32, and to drop those that are nearly 0 or 1."""

    def step(h, x):
        return (h * 0.1 + 1e-9 + x * 1.000001,) * 2

    proto = exported(Calls(lambda m, x: anyorder.scan(step, x[0], x)[0]), torch.float64)
    x = sequence(9, 2).double()
    expected = functools.reduce(lambda h, x: step(h, x)[0], x, x[0])
    assert_runtime_agrees(proto, expected, [x], rtol=1e-14, atol=1e-14)


def test_complex_exact_scans():
    def run(m, x):
        a, b = torch.polar(m.w[0].sigmoid(), m.w[1]), torch.complex(x, x.cos())
        states = anyorder.linear_scan(a, b, 0, init=b[-1]), anyorder.linear_scan(0.5j, x, 1)
        return [torch.view_as_real(h) for h in (*states, anyorder.cumprod(b, 0))]

    module, x = Calls(run), sequence(9, 2)
    assert_runtime_agrees(exported(module), module(x), [x])


def test_an_index_out_of_range_fails_at_run_time_even_by_way_of_an_exported_program():
    def run(m, x):
        return anyorder.scan(lambda h, x: (h + m.w[x[:, 0].long()], None), x[0], x)[0]

    module, x = Calls(run).eval(), sequence(9, 2).detach().clamp(-5, 5)
    proto = to_onnx(torch.export.export(module, (x[:4],), dynamic_shapes=({0: STEPS},)), (), None)
    assert_runtime_agrees(proto, x[0] + module.w[x[..., 0].long()].sum(0), [x])
    x[7, 1, 0] = WIDTH
    with pytest.raises(Exception, match="out of data bounds"):
        assert_runtime_agrees(proto, None, [x])


def test_a_program_stored_by_an_earlier_release():
    stored, x = torch.export.load(Path(__file__).parent / "stored_by_0.1.0.pt2"), sequence(7, 5)
    assert_runtime_agrees(to_onnx(stored, (), None), stored.module()(x), [x])


def test_an_op_with_no_form_fails_by_name(monkeypatch):
    monkeypatch.setattr(program, "PRINTED", program.PRINTED - {Op.TANH})
    with pytest.raises(torch.onnx.OnnxExporterError, match="no ONNX form for tanh"):
        exported(model("reflected"))


def _attends(h, x_t, x):
    return torch.tanh(x_t + ((x * h).sum(-1, keepdim=True).softmax(0) * x).sum(0))


def _mixes_rows(h, x_t, x):
    return torch.tanh(x_t + h - h.mean(0))


@pytest.mark.parametrize(("update", "size"), [(_attends, 4), (_mixes_rows, 3)])
def test_a_step_that_fixes_a_free_size_says_so(update, size):
    def run(m, x):
        return anyorder.scan(lambda h, x_t: (update(h, x_t, x),) * 2, torch.zeros_like(x[0]), x)[1]

    with pytest.warns(UserWarning, match=rf"example's size of {size} .* the step at .*test_onnx.py:\d+"):
        proto = exported(Calls(run))
    x = sequence(4, 3)
    states = [torch.zeros_like(x[0])]
    for x_t in x:
        states.append(update(states[-1], x_t, x))
    assert_runtime_agrees(proto, torch.stack(states[1:]), [x])


def test_loops_under_fuse_are_unrolled_with_a_warning():
    def run(m, x):
        h = x[0]
        for t in range(x.shape[0]):
            h = m.cell(x[t], h)
        return h

    module, x = Calls(run), sequence(4, 7)
    expected = module(x)
    with pytest.warns(anyorder.FallbackWarning, match="only the example's length"):
        proto = exported(anyorder.fuse(module))
    assert_runtime_agrees(proto, expected, [x])
