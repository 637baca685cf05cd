"""The user's classes, modules and callables stay theirs under `fuse`."""

import abc
import copy
import functools
import gc
import inspect
import pickle
import typing
import weakref
from unittest import mock

import pytest
import torch
from opacus import GradSampleModule
from support.layer_kinds import WIDTH, sequences
from support.stored_models import Looping, smooth
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import anyorder
from anyorder._tracing.purity import Watcher


def run_fused(function, *args):
    with anyorder.backend("eager"):
        account = anyorder.explain(function, *args)
    assert account.launches, account
    return account.result


def as_written(module, x):
    return Looping.forward(module, x)


class Encoder(Looping):
    def encode(self, x):
        return smooth(self.linear(x))


def test_classes_and_attributes_look_as_they_did():
    model = nn.Sequential(Encoder(), nn.Linear(WIDTH, WIDTH))

    def looks():
        modules = [(type(each), dict(vars(each)), len(vars(each)), dir(each)) for each in model.modules()]
        return modules, dict(vars(Encoder)), dict(vars(Looping)), Encoder.__subclasses__()

    before = looks()
    run_fused(anyorder.fuse(model), sequences())
    assert looks() == before
    assert not anyorder.explain(Encoder(), sequences()).loops
    assert model[0].forward.__self__ is model[0]
    assert inspect.signature(model[0].encode) == inspect.signature(Encoder().encode)


def test_super_by_the_exact_class():
    class Doubled(Looping):
        def forward(self, x):
            return 2 * super(self.__class__, self).forward(x)

    model, x = anyorder.fuse(Doubled()), sequences()
    assert_close(run_fused(model, x), 2 * as_written(model, x))


@pytest.mark.parametrize("base", [abc.ABC, typing.Generic[typing.TypeVar("V")]])
def test_another_base_before_module(base):
    class Model(base, Looping):
        pass

    model, x = anyorder.fuse(Model()), sequences()
    assert_close(run_fused(model, x), as_written(model, x))


def test_a_class_that_is_patched_later():
    model, x = anyorder.fuse(Looping()), sequences()
    with mock.patch.object(Looping, "forward", lambda self, x: smooth(x)):
        assert_close(run_fused(model, x), smooth(x))
    with mock.patch.object(Looping, "forward") as forward:
        model(x)
    forward.assert_called_once_with(x)
    with mock.patch.object(model, "forward", abs):
        assert_close(model(x), abs(x))
    assert_close(run_fused(model, x), as_written(model, x))


def _replica(module):
    """What `torch.nn.parallel.replicate` does on each device."""
    replica = module._replicate_for_data_parallel()
    replica._modules = {name: _replica(child) for name, child in module._modules.items()}
    for name, parameter in module._parameters.items():
        setattr(replica, name, parameter.clone())
    return replica


def _by_attributes(copied):
    """As meta-learning libraries clone a module."""

    def clone(module):
        twin = object.__new__(type(module))
        twin.__dict__ = copied(module.__dict__)
        return twin

    return clone


FUSED_COPIES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "replica": _replica,
    "replica of a copy": lambda module: _replica(copy.deepcopy(module)),
}
PLAIN_COPIES = {
    "dict.copy": _by_attributes(lambda attributes: attributes.copy()),
    "dict": _by_attributes(dict),
    "items": _by_attributes(lambda attributes: dict(attributes.items())),
    "copy of the dict": _by_attributes(copy.copy),
    "deepcopy of the dict": _by_attributes(copy.deepcopy),
}


@pytest.mark.parametrize("way", [*FUSED_COPIES, *PLAIN_COPIES])
def test_a_copy_runs_on_its_own_parameters(way):
    model, x = anyorder.fuse(Encoder()), sequences()
    twin = (FUSED_COPIES | PLAIN_COPIES)[way](model)
    twin._modules = {"linear": nn.Linear(WIDTH, WIDTH)}
    run = run_fused if way in FUSED_COPIES else lambda function, x: function(x)
    assert type(twin) is Encoder
    assert_close(run(twin, x), as_written(twin, x))
    assert_close(run(twin.encode, x), smooth(twin.linear(x)))
    assert_close(run_fused(model, x), as_written(model, x))


def test_a_deep_copy_of_a_parametrised_module_is_fused():
    model, x = Looping(), sequences()
    model.gain = nn.Parameter(torch.ones(1))
    anyorder.fuse(parametrize.register_parametrization(model, "gain", nn.Tanh()))
    assert_close(run_fused(copy.deepcopy(model), x), as_written(model, x))
    parametrize.remove_parametrizations(model, "gain")
    assert_close(run_fused(copy.deepcopy(model), x), as_written(model, x))


def test_a_model_is_freed_and_a_replica_at_once():
    model = anyorder.fuse(Looping())
    gc.disable()
    try:
        reference = weakref.ref(_replica(model))
        assert reference() is None
    finally:
        gc.enable()
    run_fused(model, sequences())
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_revert_leaves_nothing():
    model = anyorder.revert(anyorder.fuse(nn.Sequential(Encoder())))
    assert {type(vars(module)) for module in model.modules()} == {dict}
    assert not anyorder.explain(model, sequences()).loops
    assert b"anyorder" not in pickle.dumps(model)


def test_convert_after_fuse():
    model, x = nn.GRU(WIDTH, WIDTH), sequences()
    expected = model(x)
    assert type(anyorder.convert(anyorder.fuse(model))) is anyorder.nn.GRU
    assert_close(run_fused(model, x), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_refused_as_a_model_and_left_alone_as_a_child():
    class Scripted(torch.jit.ScriptModule):
        def __init__(self):
            super().__init__()
            self.child = Looping()

        def forward(self, x):
            for _ in range(3):
                x = x + 1
            return x

    scripted, x = Scripted(), sequences()
    with pytest.raises(TypeError, match="got a TorchScript one"):
        anyorder.fuse(scripted)
    model = anyorder.fuse(nn.Sequential(Looping(), scripted))
    assert_close(run_fused(model, x), as_written(model[0], x) + 3)


@pytest.mark.filterwarnings("ignore:Full backward hook is firing", "ignore::anyorder.FallbackWarning")
@pytest.mark.parametrize("is_fused_first", [True, False])
def test_opacus_wraps_a_fused_layer_in_either_order(is_fused_first):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.decay = nn.Parameter(torch.rand(WIDTH))

        def forward(self, x):
            h = torch.zeros_like(x[:, 0])
            for t in range(x.shape[1]):
                h = torch.tanh(self.decay * h + x[:, t])
            return h

    plain, x = nn.Sequential(nn.Linear(WIDTH, WIDTH), Gated()), torch.randn(3, 8, WIDTH)
    wrap = functools.partial(GradSampleModule, loss_reduction="sum")
    model = copy.deepcopy(plain)
    private = wrap(anyorder.fuse(model)) if is_fused_first else anyorder.fuse(wrap(model))
    run_fused(private, x).sum().backward()
    rows = [torch.autograd.grad(plain(row[None]).sum(), list(plain.parameters())) for row in x]
    found = [parameter.grad_sample for parameter in model.parameters()]
    assert_close(found, [torch.stack(by_row) for by_row in zip(*rows, strict=True)])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated")
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "LSTMCell", "GRUCell", "RNNCell"])
def test_quantisation_says_what_it_has_passed_over(kind):
    model = anyorder.convert(nn.Sequential(getattr(nn, kind)(WIDTH, WIDTH)))
    with pytest.warns(UserWarning, match=f"anyorder.nn.{kind} is not quantised.*anyorder.revert"):
        torch.ao.quantization.quantize_dynamic(model, {getattr(nn, kind)})


class Doubling(Encoder):
    @anyorder.fuse
    def forward(self, x):
        return 2 * super().forward(x)


class Quadrupling(Doubling):
    def forward(self, x):
        return 2 * super().forward(x) + self.encode(x)


def test_compilers_get_a_fused_model_as_written():
    model, x = nn.Sequential(Quadrupling()), sequences()
    with anyorder.backend("eager"):
        expected = model(x)
    anyorder.fuse(model)
    for each in (model, model[0], model[0].forward):
        assert_close(torch.compile(each, backend="eager", fullgraph=True)(x), expected)
    assert_close(torch.export.export(model, (x,)).module()(x), expected)


class Smoother:
    def __init__(self):
        self.decay, self.calls = 0.9, 0

    def __len__(self):
        return 7

    def __call__(self, x):
        self.calls += 1
        h = torch.zeros_like(x[0])
        for x_t in x:
            h = self.decay * h + x_t
        return h


def test_the_wrapper_of_an_object_is_transparent():
    smoother, plain, x = Smoother(), Smoother(), sequences()
    fused = anyorder.fuse(smoother)
    fused.decay = plain.decay = 0.1
    assert_close(run_fused(fused, x), plain(x))
    assert (smoother.decay, fused.calls, len(fused)) == (0.1, 1, 7)
    assert isinstance(fused, Smoother)
    assert vars(fused) is vars(smoother)
    for twin in (copy.copy(fused), copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        twin.decay = plain.decay = 0.5
        assert_close(run_fused(twin, x), plain(x))
    del fused.calls
    assert vars(smoother) == {"decay": 0.1}


def test_a_step_that_counts_in_a_wrapper_counts_every_step():
    def run(smoother, x):
        h = x[0]
        for x_t in x:
            h = h + smoother(x_t)
        return h

    fused, x = anyorder.fuse(Smoother()), sequences()
    with anyorder.backend("eager"):
        assert_close(anyorder.fuse(run)(fused, x), run(Smoother(), x))
    assert fused.calls == len(x)


def test_a_function_reads_the_attribute_that_is_set_on_its_wrapper():
    def scaled(x):
        return scaled.gain * smooth(x)

    fused, x = anyorder.fuse(scaled), sequences()
    fused.gain = 3
    assert_close(run_fused(fused, x), 3 * smooth(x))
    scaled.gain = 4
    assert fused.gain == 4


@anyorder.fuse
def decorated(x):
    return smooth(x)


@pytest.mark.parametrize("function", [smooth, decorated, functools.partial(smooth)])
def test_a_fused_function_is_pickled(function):
    loaded, x = pickle.loads(pickle.dumps(anyorder.fuse(function))), sequences()
    assert_close(run_fused(loaded, x), smooth(x))
    assert (loaded is function) == (function is decorated)


@anyorder.fuse
def shifted(x):
    return x + 1


def _tagged(x):
    return x + 1


_tagged.tag = "kept"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tools_take_a_fused_function():
    x, fused = sequences(), anyorder.fuse(_tagged)
    made = [torch.fx.symbolic_trace(shifted)]
    made += map(torch.jit.script, (shifted, fused)) if hasattr(torch.jit, "script") else []
    for each in (*made, torch.compile(fused, backend="eager", fullgraph=True)):
        assert_close(each(x), x + 1)
    assert torch.no_grad()(fused).tag == "kept"


def test_fuse_adds_one_frame_however_deep_the_model():
    class Nested(nn.Module):
        def __init__(self, depth):
            super().__init__()
            self.inner = Nested(depth - 1) if depth else None

        def forward(self):
            return len(inspect.stack(0)) if self.inner is None else self.inner.forward()

    assert anyorder.fuse(Nested(5))() == Nested(5)() + 1


def test_a_step_that_calls_fused_code_is_watched_only_once():
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            return torch.tanh(self.linear(x))

    def step(h, x_t):
        return cell(h + squash(x_t)), h

    cell, squash, x = anyorder.fuse(Cell()), anyorder.fuse(_tagged), sequences()
    with anyorder.backend("eager"):
        for _ in range(3):
            expected = anyorder.scan(step, x[0], x)
        with mock.patch.object(Watcher, "call", side_effect=AssertionError):
            assert_close(anyorder.scan(step, x[0], x), expected)
        with mock.patch.object(Cell, "forward", lambda self, x: x):
            assert_close(anyorder.scan(step, x[0], x)[0], x[0] + (x + 1).sum(0))
