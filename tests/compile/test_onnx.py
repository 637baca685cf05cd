"""Export to ONNX, run in ONNX Runtime at other sizes, against the layer itself."""

import io

import onnx
import onnxruntime
import pytest
import torch
from support.capturing import model, sequence, tensors_in
from support.layer_kinds import WIDTH
from torch.export import Dim
from torch.testing import assert_close

from anyorder import nn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

STEPS, BATCH = Dim("T"), Dim("B")


def to_onnx(module, args, free, **options):
    return torch.onnx.export(module.eval(), args, dynamic_shapes=free, verbose=False, **options).model_proto


def assert_runtime_agrees(proto, expected, inputs):
    session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    feeds = {port.name: x.detach().numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    assert_close([torch.from_numpy(y) for y in session.run(None, feeds)], tensors_in(expected))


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
    proto = to_onnx(layer, (sequence(4, 3).detach(),), ({0: STEPS, 1: BATCH},))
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
    with pytest.raises(RuntimeError, match=r"Use torch\.export"):
        torch.onnx.export(model("SRU"), (x,), io.BytesIO(), **options)
