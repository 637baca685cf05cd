"""A step is cast by its own device's lists of ops."""

import pytest
import torch
import torch.nn.functional as F
from support.fused_ops import USES, closed_over
from support.fusing import leaves
from support.mock_device.comparing import assert_as_written, collect

import anyorder

pytestmark = pytest.mark.filterwarnings("ignore::anyorder.FallbackWarning")

OPS = {
    "exp": torch.exp,
    "softplus": F.softplus,
    "sum": lambda y: y.sum(-1),
    "layer_norm": lambda y: F.layer_norm(y, (4,)),
    "softmax": lambda y: y.softmax(-1),
    "log_softmax": lambda y: F.log_softmax(y, -1),
    "power": lambda y: y**5,
    "square": torch.square,
    "reciprocal": lambda y: 1 / y,
    "norm": lambda y: y.norm(dim=-1),
    "normalize": F.normalize,
    "cumsum": lambda y: y.cumsum(-1),
    "prod": lambda y: y.prod(-1),
    "mean": lambda y: y.mean(-1),
    "logsumexp": lambda y: y.logsumexp(-1),
    "mse_loss": lambda y: F.mse_loss(y, y.flip(-1)),
    "cross_entropy": lambda y: F.cross_entropy(y, y.argmin(-1) * 0, reduction="none"),
    "nll_loss": lambda y: F.nll_loss(y, y.argmin(-1) * 0, y.new_ones(4).float(), reduction="none"),
    "bilinear": lambda y: F.interpolate(y.view(-1, 1, 2, 2), (3, 4), mode="bilinear"),
    "nearest": lambda y: F.interpolate(y[:, None], 6),
    "addcmul": lambda y: torch.addcmul(y.float(), y, y),
    "einsum": lambda y: torch.einsum("bi,bj->bij", y.float(), y),
    "cat": lambda y: torch.cat([y, y.float()], -1),
    "in place": lambda y: y.neg().div_(9).exp_(),
    "padding": lambda y: F.pad(y[:, None], (1, 1), "reflect"),
}


@pytest.mark.parametrize("name", OPS)
def test_an_op_after_a_product(name, device):
    linear, x = torch.nn.Linear(4, 4, device=device), torch.randn(9, 3, 4, device=device)
    torch.nn.init.constant_(linear.bias, 12.0)  # Its exponential overflows in float16.
    is_fused = device.type != "mps" or name not in ("norm", "normalize")
    with torch.autocast(device.type):
        assert_as_written(collect, lambda h, t: OPS[name](linear(h)), x, tolerance=0.05, is_fused=is_fused)


def test_every_fused_op_gives_the_dtypes_of_the_plain_one(cuda):
    w = closed_over(7, torch.float32)
    vars(w).update({name: x.detach().to(cuda) for name, x in vars(w).items()})
    h, x = torch.randn(2, 7, 6, device=cuda).half()
    compared = 0

    def dtypes(result):
        return [y.dtype for _, y in leaves(result) if isinstance(y, torch.Tensor)]

    with cuda, torch.autocast("cuda"):
        for name, use in USES.items():
            try:
                expected = use(h, x, w)
            except RuntimeError:  # It has no kernel for float16, or refuses a mix of dtypes.
                continue
            account = anyorder.explain(anyorder.scan, lambda h, x, use=use: (h, use(h, x, w)), h, x[None])
            assert dtypes(account.result[1]) == dtypes(expected), name
            compared += account.launches[0].backend == "eager"
    assert compared > 0.8 * len(USES)


def test_an_op_that_refuses_its_mix_of_dtypes_raises_at_the_same_step(device):
    linear, x, log = torch.nn.Linear(4, 4, device=device), torch.randn(9, 3, 4, device=device), []

    def run(x):
        for t in range(len(x)):
            log.append(torch.lerp(linear(x[t]) if 2 < t < 7 else x[t], x[t], 0.5))

    with torch.autocast(device.type), pytest.raises(RuntimeError, match="dtype"):
        anyorder.explain(anyorder.fuse(run), x)
    assert len(log) == 3


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_a_layer_of_torch_nn_in_a_step(kind, cuda):
    layer, x = getattr(torch.nn, kind)(4, 4, device=cuda), torch.randn(9, 3, 4, device=cuda)
    with torch.autocast("cuda"):
        assert_as_written(collect, lambda h, t: layer(h[None])[0], x, tolerance=0.05)


def test_a_warm_call_sees_autocast_come_and_go(device):
    linear, x = torch.nn.Linear(4, 4, device=device), torch.randn(9, 3, 4, device=device)
    for dtype in (None, torch.float16, None, torch.bfloat16, torch.float16):
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            assert_as_written(collect, lambda h, t: linear(h), x, tolerance=0.05)
            assert anyorder.scan(lambda h, x: (h + x, linear(h)), x[0], x)[1].dtype == linear(x).dtype


def test_the_autocast_of_the_cpu_changes_nothing(device):
    linear, x = torch.nn.Linear(4, 4, device=device), torch.randn(9, 3, 4, device=device)
    with torch.autocast("cpu"):
        assert_as_written(collect, lambda h, t: linear(h), x)


def test_a_step_that_switches_it_off(device):
    linear, x = torch.nn.Linear(4, 4, device=device), torch.randn(9, 3, 4, device=device)

    def head(h, t):
        with torch.autocast(h.device.type, enabled=False):
            return linear(h)

    with torch.autocast(device.type):
        assert_as_written(collect, head, x)


def test_an_op_that_it_bans_raises(cuda):
    x = torch.rand(9, 3, 4, device=cuda)

    def step(h, x):
        return h, F.binary_cross_entropy(x, x)

    with torch.autocast("cuda"), pytest.raises(RuntimeError, match="unsafe to autocast"):
        anyorder.scan(step, x[0], x)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_stock_module_gives_the_dtypes_of_torch_nn(kind, dtype, device):
    if not kind.endswith("Cell") and device.type == "mps" and (kind == "LSTM" or dtype is torch.float16):
        pytest.skip("the mock lacks Apple's LSTM, and torch.nn's layers refuse float16 there")
    ours, theirs = [getattr(nn, kind)(4, 4, device=device) for nn in (anyorder.nn, torch.nn)]
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(5, 4, device=device, dtype=dtype)
    with torch.autocast(device.type):
        torch.testing.assert_close(ours(x), theirs(x), rtol=0.01, atol=0.01)
