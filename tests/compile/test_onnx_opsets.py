"""An export loads at the opset that was asked for, or raises."""

import pytest
import torch

from anyorder import nn

onnxruntime = pytest.importorskip("onnxruntime")  # It is late to support a new Python.

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Halves(torch.nn.Module):
    """Its pieces are of unequal sizes."""

    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(3, 5)

    def forward(self, x):
        return (self.layer(x)[0].chunk(2, -1)[1],)


def export(module, x, opset):
    return torch.onnx.export(module.eval(), (x,), opset_version=opset, verbose=False).model_proto


@pytest.mark.parametrize(
    ("make", "opset"),
    [
        (lambda: nn.LSTM(3, 4), 17),
        (Halves, 17),
        (lambda: nn.SRU(3, 4, 1, bidirectional=True), 17),
        pytest.param(lambda: nn.LSTM(3, 4), 13, marks=pytest.mark.full_length),
        pytest.param(lambda: nn.LayerNormLSTM(3, 4), 21, marks=pytest.mark.full_length),
    ],
)
def test_an_export_loads_at_its_opset(make, opset):
    module, x = make(), torch.randn(6, 2, 3)
    proto = export(module, x, opset)
    assert [(each.domain, each.version) for each in proto.opset_import] == [("", opset)]
    session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    found = session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(found), module(x)[0])


def test_an_opset_out_of_reach_raises():
    with pytest.raises(RuntimeError, match="cannot export this model at opset_version=9"):
        export(nn.SRU(3, 4, 1), torch.randn(6, 2, 3), 9)
