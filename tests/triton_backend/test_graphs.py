"""How often a wide loop is recorded, and how long what was recorded is kept."""

import gc
import weakref

import pytest
import torch
from support.bodies import gated

import anyorder
from anyorder._backends.triton.toolchain import _private_stream_beside, toolchain_for


@pytest.fixture
def recorded(device, small_chip, monkeypatch):
    """A weak reference to each graph that is recorded from here on. The guard records none."""
    kind, references = type(toolchain_for(device)), []
    record = kind.record

    def watched(self, work):
        replay = record(self, work)
        references.append(weakref.ref(replay))
        return replay

    monkeypatch.setattr(kind, "record", watched)
    monkeypatch.setattr("anyorder._backends.triton.kernel.check_against_eager", lambda *args: None)
    return references


def test_nobody_else_is_given_the_stream_that_records(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    side = _private_stream_beside(torch.cuda.current_stream())
    assert side.cuda_stream not in {torch.cuda.Stream().cuda_stream for _ in range(100)}


def test_changing_batch_sizes_share_a_few_graphs(recorded):
    body = gated(3, 2)
    for batch in [8, 7, 5, 6, 11, 9, 1, 2, 7, 12, 5, 1]:
        operands = body.operands(4, batch)
        with anyorder.backend("triton"):
            found = body.fused(operands, 4, batch)
            body.fused([x * torch.nan for x in operands], 4, batch)  # What is left in spare rows is harmless.
        torch.testing.assert_close(found, body.loop(operands, 4, batch))
    assert len(recorded) == 5  # For 1, 2, 6, 8 and 12 rows.


def test_graphs_go_with_the_last_model_that_used_them(recorded, device):
    def train(layer):
        with anyorder.backend("triton"):
            layer(torch.randn(4, 2, 3, device=device))[0].sum().backward()

    def alive():
        gc.collect()
        return sum(reference() is not None for reference in recorded)

    layers = [anyorder.nn.GRU(3, 5, device=device) for _ in range(2)]
    for number in (0, 1, 0):
        train(layers[number])
    assert alive() == len(recorded) == 2
    layers.pop()
    assert alive() == 2
    layers.pop()
    assert alive() == 0


def test_weights_that_move_at_each_update_do_not_record_each_time(recorded, device):
    layer, x = anyorder.nn.RNN(3, 5, device=device), torch.randn(4, 2, 3, device=device)
    for _ in range(5):
        with anyorder.backend("triton"), torch.no_grad():
            layer(x)
        for weight in layer.parameters():
            weight.data = weight.data * 0.9
    assert len(recorded) == 2
