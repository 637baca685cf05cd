"""Harmless PyTorch gives under the watcher what it gives natively."""

import pytest
import torch
import torch.nn.functional as F
from support.watching import Host, is_tensor, name_of, watch
from torch import distributions, nn

from anyorder._lowering.refusal import HasEffect, Unfusable
from anyorder._tracing.purity import Watcher


class Tagged(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def doubled(self):
        return self * 2


class Scale:
    def __rmul__(self, other):
        return other * 3


def hooked():
    module = nn.Linear(4, 4)
    module.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
    module.register_forward_hook(lambda _, inputs, output: output * 2)
    return module


@torch.no_grad()
def without_gradient(x):
    return x * torch.is_grad_enabled()


def in_modes(x):
    with torch.set_grad_enabled(False), torch.enable_grad(), torch.autocast("cpu"):
        return x @ x.T


STACK = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU(), nn.Dropout(0.0), nn.BatchNorm1d(4).eval())
LAYERS = nn.ModuleList([nn.Linear(4, 4), hooked(), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))])
WEIGHTS, NAMED = nn.ParameterList([torch.ones(4), torch.zeros(4)]), nn.ModuleDict({"a": nn.Tanh()})
CELLS = nn.LSTMCell(4, 3), nn.GRUCell(4, 3), nn.RNNCell(4, 3)
ATTENTION, BLOCK = nn.MultiheadAttention(4, 2, batch_first=True), nn.TransformerEncoderLayer(4, 2, 8, 0.0)
TAGGED = torch.ones(2).as_subclass(Tagged)

CASES = [
    lambda x: (2 * x - x / 3, 1 - x, x**2, 2**x, -x, x @ x.T, ~(x > 0), abs(x), x * Scale(), x == None),  # noqa: E711
    lambda x: (x[0], x[:, 1:], x[..., None], x[[0, 1]], x[x > 0], len(x), [*x], sum(x), x.max(1).values),
    lambda x: (x.view(*x.shape[:-1], 2, -1), x.size(0), x.shape + (1,), x.shape.numel(), x.new_zeros(2)),  # noqa: RUF005
    lambda x: (torch.cat([x, x], dim=1), torch.einsum("bi,bj->bij", x, x), x.split(2, 1), x.norm(dim=1)),
    lambda x: (torch.linalg.norm(x), torch.special.expit(x), torch.fft.fft(x), torch.ops.aten.add(x, 1)),
    lambda x: (torch.ops.aten.mul.Tensor(x, x), F.softplus(x), F.pad(x, (1, 1)), F.max_pool1d(x, 2)),
    lambda x: (torch.finfo(x.dtype).eps, x.device.type == "cpu", x.to(torch.device("cpu"), torch.float64)),
    lambda x: (torch.jit.is_scripting(), torch.jit.is_tracing(), torch.compiler.is_compiling()),
    lambda x: (torch.is_tensor(x), isinstance(x, nn.Parameter), x.dtype == torch.get_default_dtype()),
    lambda x: (
        torch.tensor([1.0]),
        torch.Tensor([1, 2]),
        torch.zeros(torch.Size([2])),
        TAGGED.doubled().sum(),
    ),
    lambda x: (STACK(x), STACK[0](x), STACK[1:3](x), [layer(x) for layer in LAYERS], LAYERS[-1](x)),
    lambda x: ([x * w for w in WEIGHTS], NAMED["a"](x), next(STACK.parameters()), nn.Softmax(dim=-1)(x)),
    lambda x: [cell(x) for cell in CELLS],
    lambda x: (ATTENTION(x, x, x), BLOCK(x)),
    lambda x: (without_gradient(x), in_modes(x)),
    lambda x: distributions.Normal(x, x.exp()).log_prob(x + 1),
    lambda x: distributions.Categorical(logits=x).entropy(),
    lambda x: distributions.Independent(distributions.Bernoulli(logits=x), 1).log_prob(x.gt(0).float()),
    lambda x: distributions.MultivariateNormal(x, torch.eye(4)).log_prob(x),
    lambda x: distributions.kl_divergence(distributions.Normal(x, 1.0), distributions.Normal(0.0, 2.0)),
    lambda x: distributions.LogNormal(x, 1.0).log_prob(x.exp()),
]


@pytest.mark.parametrize("function", CASES, ids=name_of)
def test_harmless_pytorch_means_the_same(function):
    x = torch.randn(3, 4)
    expected = function(x)
    torch.testing.assert_close(watch(function, x), expected, rtol=0, atol=0)


def test_a_module_may_be_made_after_something_was_compiled():
    x = torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
    assert watch(lambda x: nn.Softmax(0)(x), x).tolist() == [0.5, 0.5]


def test_a_distributions_checks_are_assumed():
    host = Host(is_tensor)
    Watcher(host).call(lambda x: distributions.Normal(x, x).log_prob(x), [torch.ones(2)])
    assert [truth for _, truth in host.assumed] == [True] * 3


def test_a_hook_or_a_patch_that_comes_later_is_seen(monkeypatch):
    module, seen, x = nn.Linear(2, 2), [], torch.ones(2)
    watch(module, x)
    for register in (module.register_forward_hook, nn.modules.module.register_module_forward_hook):
        with register(lambda *_: seen.append(1)), pytest.raises(HasEffect, match="appends"):
            watch(module, x)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: seen.append(x))
    monkeypatch.setattr(torch.Tensor, "__add__", lambda self, x: seen.append(x))
    for step in (module, lambda x: x + 1):
        with pytest.raises(HasEffect, match="appends"):
            watch(step, x)
    assert not seen


def test_a_tensor_class_with_its_own_dispatch_is_refused():
    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            raise AssertionError

    with pytest.raises(Unfusable, match="passes a Spy"):
        watch(torch.exp, torch.ones(1).as_subclass(Spy))


def test_a_refusal_leaves_autocast():
    def step():
        with torch.autocast("cpu"):
            print()

    with pytest.raises(HasEffect):
        watch(step)
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_old_weight_norm_sets_its_weight_only_at_commit():
    module, x = nn.utils.weight_norm(nn.Linear(2, 2)), torch.ones(2)
    module.weight_g.data *= 2
    stale, watcher = module.weight, Watcher(Host())
    result = watcher.call(module, [x])
    assert module.weight is stale
    watcher.commit()
    torch.testing.assert_close(module.weight, 2 * stale)
    torch.testing.assert_close(result, module(x))


def test_setting_an_attribute_to_what_it_is_changes_nothing():
    def step(norm):
        norm.running_mean, norm.eps = norm.running_mean.to("cpu"), norm.eps
        return norm.running_mean

    norm = nn.BatchNorm1d(2)
    assert watch(step, norm) is norm.running_mean


def test_a_transform_that_nobody_intercepts_is_refused():
    with pytest.raises(Unfusable, match="calls"):
        watch(lambda x: torch.vmap(torch.sum)(x), torch.ones(2, 2))
    assert not torch._C._are_functorch_transforms_active()
