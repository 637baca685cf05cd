"""What the watcher and its host promise each other."""

import sys
import types

import pytest
import torch
from support.watching import Host, is_tensor, watch

from anyorder._lowering.refusal import HasEffect, Unfusable
from anyorder._tracing.purity import Fault, Watcher, place_of
from anyorder._tracing.purity.opcodes import expressions


def marker(*args):
    raise AssertionError("intercepted, so never run")


def test_an_interceptor_can_call_back_and_ask_where_it_is():
    places = []

    def handler(function):
        places.append(place_of(watcher.position()))
        return watcher.call(function, [watcher.adopt([])])

    def step():
        try:
            return marker(lambda own: own.append(1) or own[1])
        except IndexError:
            return "caught"

    watcher = Watcher(Host(replacements={marker: handler}))
    assert watcher.call(step, ()) == "caught"
    assert places == [(__file__, step.__code__.co_firstlineno + 2)]


def asserting(x):
    assert x, "no" if x is None else "never"
    return 1


def raising(x):
    if x or x:
        raise ValueError(f"{x}")
    return 1


def negating(x):
    if not x > 0:
        raise ValueError
    return 1


@pytest.mark.parametrize(
    ("step", "truths"), [(asserting, [True]), (raising, [False] * 2), (negating, [True])]
)
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_a_check_on_a_traced_value_is_assumed_to_pass(step, truths, value):
    host = Host(is_tensor)
    assert Watcher(host).call(step, [torch.tensor(value)]) == 1
    assert [truth for _, truth in host.assumed] == truths


def test_a_branch_or_a_check_that_is_caught_is_not_assumed():
    def catching(x):
        try:
            return negating(x)
        except ValueError:
            return 2

    host = Host(is_tensor)
    for step in (catching, lambda x: 1 if x else 2):
        assert Watcher(host).call(step, [torch.tensor(0.0)]) == 2
    assert not host.assumed


def test_a_traced_value_passes_for_a_tensor_but_has_no_identity():
    traced, start = torch.nn.Parameter(torch.ones(1)), torch.ones(1)
    watcher = Watcher(Host(lambda value: value is traced))
    assert watcher.call(lambda h: (type(h), h.__class__), [traced]) == (torch.Tensor, torch.Tensor)
    for step in (lambda h: h is start, lambda h: id(h)):
        with pytest.raises(Unfusable):
            watcher.call(step, [traced])


def test_an_uncaught_exception_is_a_refusal_at_its_line():
    with pytest.raises(Unfusable, match="raises ValueError") as caught:
        watch(lambda: negating(0))
    assert isinstance(caught.value.__cause__, ValueError)
    assert caught.value.place == (__file__, negating.__code__.co_firstlineno + 2)


def swallowing():
    try:
        return marker().real
    except BaseException:
        return None


def test_no_handler_sees_an_interrupt_or_a_fault(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Watcher(Host(replacements={marker: interrupt})).call(swallowing, ())
    monkeypatch.setattr(expressions, "get_attribute", lambda *_: [][0])
    with pytest.raises(Fault, match="IndexError"):
        Watcher(Host(replacements={marker: int})).call(swallowing, ())


def endless():
    while True:
        pass


def bottomless():
    return bottomless()


@pytest.mark.parametrize(("step", "words"), [(endless, "too much"), (bottomless, "too deeply")])
def test_work_is_bounded(step, words):
    with pytest.raises(Unfusable, match=words):
        watch(step)


def test_what_a_step_only_reaches_is_not_visited():
    words = {n: [n] for n in range(100)}
    words[0].append(words)  # A walk would never end.
    assert watch(lambda: (len(words), words[7], 5 in words, words.get(8), len(words[0]))) == (
        100,
        [7],
        True,
        [8],
        2,
    )


def test_a_step_without_source_runs_under_a_debugger():
    def trace(frame, event, argument):
        frame.f_locals  # noqa: B018  It adds references, as a debugger does.
        return trace

    outside, previous = [[]], sys.gettrace()
    step = eval("lambda items: (items + [1]).append(2) or items[:].pop().append(3)")
    sys.settrace(trace)
    try:
        assert watch(eval("lambda items: (items + [1]).pop()"), outside) == 1
        with pytest.raises(HasEffect):
            watch(step, outside)
    finally:
        sys.settrace(previous)
    assert outside == [[]]


def test_an_attribute_set_before_it_is_read_is_deferred():
    def step(space):
        space.t = 1
        space.t += 1
        return space.t

    space, watcher = types.SimpleNamespace(t=0), Watcher(Host())
    assert (watcher.call(step, [space]), space.t) == (2, 0)
    watcher.commit()
    assert space.t == 2


@pytest.mark.parametrize(
    "step",
    [
        lambda s: hasattr(s, "t") or setattr(s, "t", 1),
        lambda s: vars(s).get("t") or setattr(s, "t", 1),
        lambda s: setattr(s, "t", 1) or vars(s),
        lambda s: setattr(s, "t", []),
        lambda s: setattr(s, "t", (torch.ones(1),)),
    ],
)
def test_other_stores_are_not_deferred(step):
    space = types.SimpleNamespace()
    with pytest.raises(HasEffect):
        Watcher(Host(is_tensor)).call(step, [space])
    assert not vars(space)


def test_a_store_is_not_deferred_past_an_alias_of_the_dict():
    space = types.SimpleNamespace(t=0)
    alias = vars(space)
    with pytest.raises(HasEffect):
        watch(lambda: setattr(space, "t", alias["t"] + 1))


def test_our_own_functions_run_natively_but_what_they_are_given_is_watched():
    ours, log = {"__name__": "anyorder._tracing.example"}, []
    exec("def run(log, callback): log.append('ours'); return callback()", ours)
    with pytest.raises(HasEffect, match="appends"):
        watch(lambda: ours["run"](log, lambda: log.append("theirs")))
    assert log == ["ours"]


def test_a_mode_sees_each_torch_call_and_its_refusal_gets_a_place():
    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append((function.__name__, place_of(watcher.position()).line))
            if function is torch.asinh:
                raise Unfusable("uses asinh")
            return function(*args, **(kwargs or {}))

    def step(h):
        h = norm(h * 2)
        return torch.asinh(h)

    norm, h, seen, watcher = torch.nn.LayerNorm(2), torch.ones(2), [], Watcher(Host())
    with pytest.raises(Unfusable) as caught, Mode():
        watcher.call(step, [h])
    line = step.__code__.co_firstlineno
    assert seen == [("mul", line + 1), ("layer_norm", line + 1), ("asinh", line + 2)]
    assert caught.value.place == (__file__, line + 2)
