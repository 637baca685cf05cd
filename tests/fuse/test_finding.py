"""`fuse` finds a loop wherever it is called from, and believes only the source that the code came from."""

import functools
import importlib.util
import linecache
import sys
import textwrap
import threading
import warnings

import pytest
import torch
from support import stored_models
from support.fusing import assert_fused, compare
from support.layer_kinds import sequences
from support.stored_models import Looping, smooth
from torch import nn
from torch.testing import assert_close

import anyorder


def imported(path, text):
    path.write_text(textwrap.dedent(text))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))
    linecache.checkcache()  # As any formatted traceback does.


def euler(field, y, xs):
    for x in xs:
        y = y + 0.1 * field(x, y)
    return y


# fmt: off
LAMBDAS = [
    lambda x: euler(lambda x_t, y: x_t.sin() - y, x[0], x),
    lambda x: (lambda y: (lambda z: smooth(z) + y)(2 * y))(x),
    lambda x: smooth(x), lambda x: 2 * smooth(x), lambda x: smooth(x),
    lambda x: (lambda a, b: smooth(a - b))(x, 1) * (lambda b, a: smooth(a - b))(x, 1),
    lambda x, then=lambda y: smooth(y): then(x).sin(),
]
# fmt: on


@pytest.mark.parametrize("function", LAMBDAS)
def test_lambdas_that_share_a_line(function):
    assert_fused(function, sequences().double().requires_grad_(), order=1)


class Helped(nn.Module):
    def forward(self, x):
        return smooth(x)


class Private(nn.Module):
    def forward(self, x):
        return self._run(x)

    def _run(self, x):
        return [smooth(each) for each in (x, -x)]


class Solver:
    def integrate(self, x):
        return smooth(x)


class Solving(nn.Module):
    def __init__(self):
        super().__init__()
        self.solvers = {"euler": Solver()}

    @torch.no_grad()
    def forward(self, x):
        return self.solvers["euler"].integrate(x)


class Imported(nn.Module):
    def forward(self, x):
        return stored_models.smooth(x)


class Holding(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = functools.partial(lambda f, x: f(x), smooth)

    def forward(self, x):
        return self.act(x)


@pytest.mark.parametrize("child", [Looping, Helped, Private, Solving, Imported, Holding])
def test_a_child_that_is_called_directly(child):
    model, x = nn.ModuleDict({"child": nn.Sequential(child())}), sequences()
    expected = model.child(x)
    with anyorder.backend("eager"):
        account = anyorder.explain(anyorder.fuse(model).child, x)
    assert account.launches
    assert_close(account.result, expected)


@pytest.mark.parametrize(
    "register",
    [
        lambda module: module.register_forward_pre_hook(lambda module, args: 2 * args[0]),
        lambda module: module.register_forward_hook(lambda module, args, y: 2 * y, always_call=True),
        lambda module: module.register_full_backward_hook(lambda module, grads, _: (2 * grads[0],)),
    ],
    ids=["before", "after", "backward"],
)
@pytest.mark.parametrize("is_reached_from_a_function", [False, True])
def test_a_module_with_a_hook(register, is_reached_from_a_function):
    register(model := Looping().double())
    target = (lambda x: model(x)) if is_reached_from_a_function else model
    assert_fused(target, sequences().double().requires_grad_(), order=1)


def test_a_loop_in_a_hook():
    model = nn.Sequential(nn.Tanh())
    model[0].register_forward_hook(lambda module, args, y: smooth(y))
    assert_fused(model, sequences().double())


def test_a_while_with_no_source_is_reported():
    namespace = {}
    exec("def halve(x):\n    while x.max() > 1:\n        x = x / 2\n    return x", namespace)
    _, (message,) = compare(lambda x: namespace["halve"](x), torch.full((2,), 9.0))
    assert "the source of halve cannot be read" in message


def test_a_nested_function_that_is_first_called_after_an_edit(tmp_path):
    text = """
    def run(x, is_training):
        def evaluate():
            h = 0 * x[0]
            for x_t in x:
                h = 0.5 * h + x_t
            return h
        return x.sum(0) if is_training else evaluate()
    """
    run, x = imported(path := tmp_path / "job.py", text).run, sequences()
    anyorder.fuse(run)(x, True)
    edit(path, "0.5", "0.99")
    assert_fused(run, x, False)


EDITED = """
def run(x, y):
    h = 0 * x[0]
    assert (decay := 0.5)
    for x_t in x:
        h = decay * h + x_t - y[0]
    return h
"""


@pytest.mark.parametrize(
    ("old", "new"), [("0.5", "0.99"), ("(x, y)", "(y,  x)")], ids=["assert", "arguments"]
)
def test_an_edit_outside_the_loop_is_noticed(tmp_path, old, new):
    run = imported(path := tmp_path / "job.py", EDITED).run
    edit(path, old, new)
    _, (message,) = compare(run, sequences(1), sequences(2))
    assert "has changed since it was imported" in message


def test_a_file_that_was_edited_and_imported_again(tmp_path):
    assert_fused(imported(path := tmp_path / "job.py", EDITED).run, sequences(1), sequences(2))
    assert_fused(imported(path, EDITED.replace("0.5", "0.99")).run, sequences(1), sequences(2))


def test_the_warnings_of_an_import_are_not_repeated(tmp_path):
    with pytest.warns(SyntaxWarning):
        run = imported(tmp_path / "job.py", EDITED.replace("(decay := 0.5)", "(decay := 0.5) is not 1")).run
    with warnings.catch_warnings(record=True) as caught, anyorder.backend("eager"):
        warnings.simplefilter("always")
        assert anyorder.explain(anyorder.fuse(run), sequences(1), sequences(2)).launches
    assert SyntaxWarning not in [each.category for each in caught]


def test_first_calls_from_threads_leave_the_warning_filters_alone(tmp_path):
    text = "".join(f"def f{i}(x):\n    return f{i + 1}(x)\n" for i in range(40)) + "f40 = abs\n"
    anyorder.fuse(abs)(1)
    interval, before, results = sys.getswitchinterval(), list(warnings.filters), []
    sys.setswitchinterval(1e-5)
    try:
        for trial in range(8):
            fused = anyorder.fuse(imported(tmp_path / f"chain{trial}.py", text).f0)
            threads = [threading.Thread(target=lambda f=fused: results.append(f(-1))) for _ in range(4)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            assert warnings.filters == before
    finally:
        sys.setswitchinterval(interval)
    assert results == [1] * 32
