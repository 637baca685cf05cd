"""The objects, views, attributes and variables that a fused loop leaves are those of the loop as written."""

import dataclasses
import gc
import io
import pdb
import sys
import threading
import weakref

import pytest
import torch
from support.fusing import assert_same_program
from torch import nn

import anyorder

T, B, H = 40, 3, 4


def data(requires_grad=False):
    return torch.randn(T, B, H, requires_grad=requires_grad)


@dataclasses.dataclass
class Transition:
    h: torch.Tensor
    is_last: bool = False


def test_the_last_record_is_the_one_in_the_list():
    def rollout(xs):
        h, episode = torch.zeros(B, H), []
        for x in xs:
            h = torch.tanh(h + x)
            transition = Transition(h)
            episode.append(transition)
        transition.is_last = True
        return [vars(each) for each in episode]

    episode = assert_same_program(lambda fuse: fuse(rollout)(data()))
    assert [each["is_last"] for each in episode] == [t == T - 1 for t in range(T)]


def test_a_change_to_the_final_state_shows_in_the_view_that_was_kept():
    def run(xs, activation):
        h, ys = torch.zeros(B, H), []
        for x in xs:
            h = h / 2 + x
            ys.append(h[:, None])
        activation(h)
        return torch.cat(ys, 1)

    ys = assert_same_program(lambda fuse: fuse(run)(data(), nn.ReLU(inplace=True)))
    assert ys[:, -1].min() == 0 > ys[:, -2].min()


def test_one_item_of_a_list_has_an_attribute():
    def weighted(tensors):
        total = torch.zeros(())
        for x in tensors:
            total = total + getattr(x, "weight", 1.0) * x.square().sum()
        return total

    def program(fuse):
        tensors = [torch.randn(H) for _ in range(T)]
        tensors[T // 2].weight = 10.0
        return fuse(weighted)(tensors)

    assert_same_program(program)


def test_a_masked_write_of_another_dtype():
    def resetting(xs):
        v, rest = torch.zeros(B, H), torch.tensor(0)
        for x in xs:
            v = v + x
            v[v > 1] = rest
        return v

    assert_same_program(lambda fuse: fuse(resetting)(data()))


def test_a_subnormal_epsilon_keeps_a_logarithm_finite():
    def entropy(ps):
        total = ps.new_zeros(B)
        for p in ps:
            total = total - (p * torch.log(p + 1e-40)).sum(1)
        return total

    ps = data().relu()
    with anyorder.backend("cpu"):
        account = anyorder.explain(anyorder.fuse(entropy), ps)
    assert account.launches
    torch.testing.assert_close(account.result, entropy(ps))


class Attending(nn.Module):
    """Each step sets an attribute that none reads, so a call finds the last call's tensor there."""

    def __init__(self):
        super().__init__()
        self.cell = nn.RNNCell(H, H)

    def forward(self, xs):
        h = torch.zeros(B, H)
        for x in xs:
            self.attention = (h * x).softmax(-1)
            h = self.cell(self.attention * x, h)
        return h


def test_the_last_calls_tensor_does_not_join_the_graph():
    def program(fuse):
        model = fuse(Attending())
        optimiser = torch.optim.AdamW(model.parameters(), 0.01)
        for _ in range(3):
            optimiser.zero_grad()
            model(data()).square().mean().backward()
            optimiser.step()
        return model.state_dict(), model.attention

    assert_same_program(program)


def test_the_next_call_frees_the_last_calls_input():
    def program(fuse):
        model = fuse(Attending())
        model(data())
        model(xs := data(requires_grad=True))
        reference = weakref.ref(xs)
        del xs
        model(data())
        gc.collect()
        return reference() is None

    assert assert_same_program(program)


@pytest.mark.parametrize("momentum", [0.1, 1.0])
@pytest.mark.parametrize("starts_as_none", [False, True])
def test_batch_norm_keeps_its_statistics_between_steps_that_run_as_written(starts_as_none, momentum):
    """Those steps save the statistics, and PyTorch's op changes them without raising their version."""

    def normalised(layers, xs):
        h, states = None if starts_as_none else torch.zeros(B, H), []
        for x in xs:
            h = layers.norm(layers.cell(x, h))
            states.append(h)
        return torch.stack(states)

    def program(fuse):
        layers = nn.ModuleDict({"cell": nn.RNNCell(H, H), "norm": nn.BatchNorm1d(H, 0.1, momentum)})
        for _ in range(2):
            fuse(normalised)(layers, data()).sin().sum().backward()
        return [parameter.grad for parameter in layers.parameters()], layers.state_dict()

    assert_same_program(program)


def test_another_thread_sees_only_tensors_in_an_attribute():
    """The threads take turns at each call that the fused one makes, so that no moment is missed."""

    class Stateful(nn.RNNCell):
        def run(self, xs):
            for x in xs:
                self.h = self(x, self.h)

    model, seen = anyorder.fuse(Stateful(H, H)), set()
    model.h = torch.zeros(B, H)

    def monitor(frame, event, arg):
        if event == "call" and frame.f_code.co_name in ("__torch_function__", "__torch_dispatch__", "launch"):
            thread = threading.Thread(target=lambda: seen.add(type(model.h)))
            thread.start()
            thread.join()

    sys.setprofile(monitor)
    try:
        with torch.no_grad(), anyorder.backend("eager"):
            accounts = [anyorder.explain(model.run, data()) for _ in range(2)]
    finally:
        sys.setprofile(None)
    assert all(account.launches for account in accounts)
    assert seen == {torch.Tensor}


def test_a_debugger_after_the_loop_sees_every_variable():
    def run(xs, debugger):
        h, ys = torch.zeros(B, H), []
        for t in range(T):
            h = torch.tanh(h + xs[t])
            ys.append(h)
        debugger.set_trace()
        return torch.stack(ys)

    commands, screen = io.StringIO("p t, len(ys), ys[-1] is h\ncontinue\n"), io.StringIO()
    debugger = pdb.Pdb(stdin=commands, stdout=screen, nosigint=True, readrc=False)
    with anyorder.backend("eager"):
        assert anyorder.explain(anyorder.fuse(run), data(), debugger).launches
    assert f"({T - 1}, {T}, True)" in screen.getvalue()
