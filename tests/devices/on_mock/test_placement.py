"""Every tensor ends on the device where the plain loop leaves it."""

import pytest
import torch
from support.mock_device.comparing import assert_as_written, assert_equal, collect

import anyorder
from anyorder._loops.aliases import overlap

pytestmark = pytest.mark.filterwarnings("ignore::anyorder.FallbackWarning")
RATE = torch.tensor(0.5)

LEFT_ON_THE_HOST = {
    "cpu": lambda h, t: h.detach().cpu(),
    "to": lambda h, t: h.to("cpu") * 2,
    "to a tensor": lambda h, t: h.to(RATE),
    "type_as": lambda h, t: h.type_as(RATE),
    "type": lambda h, t: h.type("torch.FloatTensor"),
    "like": lambda h, t: torch.ones_like(h, device="cpu"),
    "the index": lambda h, t: torch.tensor(t),
    "a scalar by the index": lambda h, t: RATE * t,
    "a scalar": lambda h, t: RATE.expand_as(h),
    "a sample": lambda h, t: torch.rand(3),
    "a sample of a copy": lambda h, t: torch.rand_like(h.cpu()).to(h.device),
}
BROUGHT_BACK = {
    "a copy": lambda h, t: h.cpu().sin().to(h.device),
    "a scalar": lambda h, t: h * h.sum().cpu(),
    "a sample": lambda h, t: h + torch.randn(4).to(h.device),
    "a sampled scalar": lambda h, t: h * torch.rand(()),
    "integers": lambda h, t: h * torch.randint(3, h.shape, device=h.device),
    "the index": lambda h, t: h[:, :2] * torch.tensor([t, 1]).to(h),
    "a question": lambda h, t: h + h.cpu().is_cpu + 2 * h.is_cpu,
    "a range": lambda h, t: h * torch.arange(0, 2, 0.5, device=h.device),
    "categories": lambda h, t: torch.multinomial(h.softmax(-1), 1),
}


def draw(device):
    return torch.randn(9, 3, 4, device=device, requires_grad=True)


@pytest.mark.parametrize("name", LEFT_ON_THE_HOST)
def test_a_result_that_is_left_on_the_host(name, device):
    assert_as_written(collect, LEFT_ON_THE_HOST[name], draw(device), is_fused=False)


@pytest.mark.parametrize("name", BROUGHT_BACK)
def test_a_value_that_only_passes_through_the_host(name, device):
    assert_as_written(collect, BROUGHT_BACK[name], draw(device))


def test_a_scan_leaves_its_output_on_the_host(device):
    x = draw(device)
    assert_equal(anyorder.scan(lambda h, x: (h + x, x.cpu()), x[0], x)[1], x.cpu(), 0)


def test_a_copy_on_the_host_shares_no_memory(device):
    def head(h, t):
        h.detach().cpu().zero_()
        return h

    assert_as_written(collect, head, draw(device), is_fused=None)


@pytest.mark.parametrize("sample", [torch.bernoulli, lambda p: p.multinomial(2, True)])
def test_a_sampler_whose_kernel_is_the_devices_own_runs_as_written(sample, device):
    x = draw(device)
    assert_as_written(collect, lambda h, t: sample(h.softmax(-1)), x, is_fused=False)
    assert anyorder.scan(lambda h, x: (h, sample(x.softmax(-1))), x[0], x)[1].device == device


@pytest.mark.parametrize("head", [lambda x: x + x.cpu(), lambda x: x + torch.randn(4)])
def test_a_mix_of_devices_raises(head, device):
    x = draw(device)
    with pytest.raises(RuntimeError, match="same device"):
        anyorder.scan(lambda h, x: (h, head(x)), x[0], x)


def test_a_number_that_is_read_on_the_host(device):
    def logs(x):
        h, log = x[0], []
        for x_t in x:
            h = h + x_t
            log.append(h.sum().cpu().item())
        return h, log

    assert_as_written(logs, draw(device), is_fused=device.type == "cuda")


def test_a_loop_on_the_host_beside_a_tensor_on_the_device(device):
    def run(x, other):
        h = x[0]
        for x_t in x:
            h = h.sin() + x_t * other.shape[0]
        return h

    assert_as_written(run, draw("cpu"), draw(device), is_fused=None)


def test_a_state_in_a_dict_beside_a_scalar_on_the_host(device):
    def run(x, rate):
        state = {"h": x[0]}
        for _ in range(9):
            state["h"] = state["h"].sin() * rate
        return state["h"]

    assert_as_written(run, draw(device), RATE)


def test_a_step_on_the_host_moves_its_output(device):
    assert_as_written(collect, lambda h, t: h.to(device), draw("cpu"), is_fused=False)


@pytest.mark.parametrize("start", ["cpu", "cuda:0", "cuda:1"])
@pytest.mark.parametrize(
    "move", [lambda h: h.cuda(), lambda h: h.cuda(1), lambda h: h.to(1), lambda h: h.to("cuda")]
)
def test_moves_between_gpus(start, move, cuda):
    assert_as_written(collect, lambda h, t: move(h), draw(start), is_fused=None)


def test_a_move_to_the_same_gpu_is_fused(cuda):
    assert_as_written(collect, lambda h, t: h.cuda() + h.cuda(0) + h.to("cuda"), draw(cuda))


def test_the_handles_of_buffers_are_not_taken_for_addresses(device, monkeypatch):
    x, y = torch.zeros(2, 100, device=device), torch.zeros(2, 100, device=device)
    if device.type == "mps":  # Two buffers' handles lie close together, however large they are.
        handles = {each.untyped_storage().data_ptr(): 64 * at for at, each in enumerate((x, y), 1)}

        def data_ptr(tensor):
            return handles[tensor.untyped_storage().data_ptr()] + tensor.storage_offset() * tensor.itemsize

        monkeypatch.setattr(torch.Tensor, "data_ptr", data_ptr)
    assert not overlap([x], [y])
    assert not overlap([x[0]], [x[1]])
    assert overlap([x[1]], [y, x[:, 5]])
