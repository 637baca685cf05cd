"""What `fuse` is given stays what it was: a function with its closure and signature, or a module."""

import copy
import functools
import gc
import importlib.util
import inspect
import io
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.fusing import assert_fused, compare
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import anyorder

B, T, H = 3, 10, 4


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def data(steps=T):
    return torch.randn(steps, B, H, dtype=torch.float64, requires_grad=True)


def smooth(x, decay=0.5, *, start=0.0):
    """Docs."""
    h, ys = torch.full_like(x[0], start), []
    for x_t in x:
        h = decay * h + x_t.sin()
        ys.append(h)
    return torch.stack(ys)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(H, H).double()

    def step(self, h):
        return self.linear(h)


class Stateful(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("h", torch.zeros(B, H, dtype=torch.float64))
        self.__gain, self.calls, self.history = 0.5, 0, []

    def step(self, h):
        self.calls += 1
        return super().step(h)

    def forward(self, x):
        __last = None
        for t in range(len(x)):
            self.h = __last = torch.tanh(self.step(self.h) + super().step(x[t]) * self.__gain)
            self.history.append(self.h.detach().clone())
        return __last, self.calls, self.history


class Recurrent(Base):
    def forward(self, x):
        h, ys = torch.zeros_like(x[0]), []
        for x_t in x:
            h = torch.tanh(self.step(h) + x_t)
            ys.append(h)
        return torch.stack(ys)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Recurrent(), nn.Tanh(), Recurrent())

    def forward(self, x):
        return smooth(self.layers(x))

    def encode(self, x):
        return smooth(x)


def is_fused(function, *args):
    with anyorder.backend("eager"):
        return any(loop.reason is None for loop in anyorder.explain(function, *args).loops)


def test_state_in_buffers_attributes_and_private_names():
    assert_fused(Stateful(), data())


def test_a_function_keeps_its_signature_defaults_and_name():
    fused = anyorder.fuse(smooth)
    assert (fused.__name__, fused.__doc__) == ("smooth", "Docs.")
    assert inspect.signature(fused) == inspect.signature(smooth)
    assert anyorder.fuse(fused) is fused
    assert_fused(functools.partial(smooth, start=1.0), data())
    assert_fused(lambda x: smooth(x, decay=0.2), data())


def test_methods_of_every_kind():
    class Filters:
        @anyorder.fuse
        def plain(self, x):
            return smooth(x)

        @anyorder.fuse
        @staticmethod
        def static(x):
            return smooth(x)

        @classmethod
        @anyorder.fuse
        @torch.no_grad()
        def decorated(cls, x):
            return smooth(x)

    x, filters = data(), Filters()
    for method in (filters.plain, filters.static, filters.decorated, anyorder.fuse(Model().encode)):
        assert is_fused(method, x)
    assert not filters.decorated(x).requires_grad


def test_nonlocal_and_global_variables_are_left_as_written():
    def counted(x):
        global _steps
        total, _steps = 0, 0

        def run():
            nonlocal total
            global _steps
            for x_t in x:
                total = total + x_t
                _steps += 1

        run()
        return total, _steps

    assert_fused(counted, data())


def test_a_module_is_the_same_module():
    model = Model()
    keys, text = list(model.state_dict()), repr(model)
    assert anyorder.fuse(anyorder.fuse(model)) is model
    assert isinstance(model, Model)
    assert (list(model.state_dict()), repr(model)) == (keys, text)
    assert all(is_fused(method, data()) for method in (model, model.forward, model.encode, model.layers[0]))


def test_a_parametrisation_can_still_be_removed():
    class Scaled(Recurrent):
        def step(self, h):
            return h * self.gain

    model = Scaled()
    model.gain = nn.Parameter(torch.rand(H))
    anyorder.fuse(parametrize.register_parametrization(model, "gain", nn.Tanh()))
    assert is_fused(model, data())
    assert is_fused(parametrize.remove_parametrizations(model, "gain"), data())
    assert type(anyorder.revert(model)) is Scaled


def test_a_registry_of_subclasses_is_left_alone():
    registry = {}

    class Registered(nn.Module):
        def __init_subclass__(cls, name):
            registry[name] = cls

    class Smoother(Registered, name="smoother"):
        def __call__(self, x):
            return smooth(x)

    assert is_fused(anyorder.fuse(Smoother()), data())
    assert registry == {"smoother": Smoother}


def test_a_forward_that_was_patched_on_the_module():
    model, x = Recurrent(), data()
    model.forward = patch = functools.partial(Recurrent.forward, model)
    twin = copy.deepcopy(anyorder.fuse(model))
    assert is_fused(twin, x)
    twin(x).sum().backward()
    assert model.linear.weight.grad is None
    assert anyorder.revert(model).forward is patch


def test_loops_are_found_through_torch_func():
    def run(x):
        def loss(weights):
            return smooth(torch.func.functional_call(model, weights, x)).sum()

        return torch.func.grad(loss)(dict(model.named_parameters()))

    model = Recurrent()
    account = assert_fused(run, data(), order=1)
    assert {loop.function for loop in account.loops if not loop.reason} == {"smooth", "Recurrent.forward"}


def _saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), _saved_and_loaded]
)
def test_a_copy_is_fused_and_runs_on_its_own_parameters(duplicate):
    model, plain, x = anyorder.fuse(Model()), Model(), data()
    twin = duplicate(model)
    twin.load_state_dict(plain.state_dict())
    assert is_fused(twin, x)
    with anyorder.backend("eager"):
        torch.testing.assert_close(twin(x), plain(x))
        assert not torch.allclose(model(x), plain(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _saved_and_loaded])
def test_a_fused_method_that_is_put_back_on_its_module_is_copied_and_reverted(duplicate):
    model, x = Recurrent(), data()
    model.forward = anyorder.fuse(anyorder.fuse(model.forward))
    assert inspect.signature(model.forward) == inspect.signature(Recurrent().forward)
    twin = duplicate(model)
    assert is_fused(twin, x)
    twin(x).sum().backward()
    assert model.linear.weight.grad is None
    assert twin.linear.weight.grad is not None
    assert not anyorder.explain(anyorder.revert(twin), x).loops


def test_hooks_run_as_often_as_they_did():
    def run(x):
        model, seen = Model(), []
        for module in model.modules():
            module.register_forward_hook(
                lambda module, args, y: seen.append((type(module).__name__, y.detach().sum()))
            )
        return model(x), seen

    account = assert_fused(run, data())
    assert account.result["result[1]"] == (list, 2 * T + 5)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoints(use_reentrant):
    def run(x):
        return checkpoint(smooth, x, use_reentrant=use_reentrant)

    x, found = data(), []
    for function in (run, anyorder.fuse(run)):
        function(x).square().sum().backward()
        found.append(x.grad)
        x.grad = None
    torch.testing.assert_close(*found)
    assert is_fused(anyorder.fuse(run), x)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.vmap(torch.func.grad(lambda x: f(x).square().sum()), in_dims=1),
        lambda f: lambda x: torch.func.jvp(f, (x,), (x.cos(),)),
        lambda f: torch.compile(f, backend="eager", fullgraph=True),
        lambda f: lambda x: anyorder.scan(lambda h, x_t: (h + f(x_t)[-1], h), x[0, 0], x, batched=False),
    ],
    ids=["per-sample", "forward mode", "compile", "within a scan"],
)
def test_transforms(transform):
    def filled(x):
        out = torch.zeros_like(x)
        for t in range(len(x)):
            out[t] = x[t].exp()
        return smooth(out)

    x = data().detach()
    with anyorder.backend("eager"):
        torch.testing.assert_close(transform(anyorder.fuse(filled))(x), transform(filled)(x))


def test_threads_share_a_function():
    fused, inputs = anyorder.fuse(smooth), [data(steps) for steps in range(5, 21)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(fused, inputs)), list(map(smooth, inputs)))


@pytest.mark.parametrize("make", [lambda: smooth, Model])
def test_python_work_does_not_grow_with_the_steps(make):
    fused, counts = anyorder.fuse(make()), []

    def count(frame, event, arg):
        counts[-1] += 1

    for steps in (200, 400):
        fused(x := data(steps))
        counts.append(0)
        sys.setprofile(count)
        try:
            fused(x)
        finally:
            sys.setprofile(None)
    assert counts[1] < counts[0] + 100


def test_tensors_are_freed_without_the_collector():
    def run(x):
        h = None
        for t in range(len(x)):
            h = x[t] if h is None else h.sin() + x[t]
        return h

    fused = anyorder.fuse(run)
    fused(data())
    gc.disable()
    try:
        x = data()
        references = weakref.ref(x), weakref.ref(fused(x))
        del x
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_function_with_no_source_runs_as_written():
    namespace = {"torch": torch}
    exec(inspect.getsource(smooth), namespace)
    _, (message,) = compare(namespace["smooth"], data())
    assert "the source of smooth cannot be read" in message


def test_a_file_that_was_edited_is_not_believed(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("import torch\n" + inspect.getsource(smooth))
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(path.read_text().replace("h + x_t", "h - x_t"))
    _, (message,) = compare(module.smooth, data())
    assert "has changed since it was imported" in message


def test_explain_lists_each_loop_once_and_groups_launches():
    model = anyorder.fuse(Model())
    with anyorder.backend("eager"):
        account = anyorder.explain(lambda: [model(data()) for _ in range(3)])
    loops = {loop.function: loop for loop in account.loops}
    lines, first = inspect.getsourcelines(smooth)
    line = first + lines.index("    for x_t in x:\n")
    assert (loops["smooth"].file, loops["smooth"].line, loops["smooth"].module) == (__file__, line, "Model")
    assert loops["Recurrent.forward"].module == "Recurrent"
    assert len(account.launches) == 9
    assert str(account).count("order 0") == 2
    assert "(6 times)" in str(account)
    assert str(account).count(f"{__file__}:{line} in smooth, run by Model\n") == 1
    assert str(loops["smooth"]) == f"{__file__}:{line} in smooth, run by Model: fused"


@pytest.mark.parametrize(("target", "got"), [(Model, "the class Model"), (3, "int")])
def test_bad_targets(target, got):
    with pytest.raises(TypeError, match=f"target: expected a function, .* got {got}"):
        anyorder.fuse(target)
