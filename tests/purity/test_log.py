"""The log of reads as a driver uses it, and the cache of replays."""

import gc
import operator
import types

import pytest
import torch

from anyorder._tracing import cache
from anyorder._tracing.cache import Cache
from anyorder._tracing.host import Host
from anyorder._tracing.log import Log
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.recording.recorder import Recorder


def logged(*roots):
    log = Log()
    for root in roots:
        log.root(root)
    return log


def replay_of(step):
    """That of a step with no arguments, which gives its result."""
    host = Host(Recorder(torch.device("cpu")))
    host.log.root(step)
    with host.recording():
        result = host.invoke(step)
    register = host.log.register_of(result)
    host.close()
    return host.log.replay([register])


def test_a_replay_follows_paths_and_gives_the_current_objects():
    first, second = [types.SimpleNamespace(items=[0, torch.rand(2)]) for _ in range(2)]
    log = logged(first)
    items = log.read(dict.get, log.read(vars, first), "items", MISSING)
    replay = log.replay([log.register_of(log.read(operator.getitem, items, -1)), log.register_of(7)])
    second.items.insert(0, None)
    found = replay(second)
    assert found[0] is second.items[-1] and found[1] == 7
    assert replay(types.SimpleNamespace()) is None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *[(1, True), (1, 1.0), (0.0, -0.0), (0.5, 0.25), ("a", "b"), (None, 0), ([], ()), (int, float)],
        *[
            (torch.ones(2), other)
            for other in (torch.ones(3), torch.ones(2).double(), torch.ones(2).to("meta"))
        ],
        (torch.ones(2), torch.ones(2).to_sparse()),
        (torch.ones(2), torch.ones(2, requires_grad=True)),
        (torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.ones(2))),
    ],
)
def test_a_read_must_give_the_like(old, new):
    log = logged(box := [old])
    log.read(operator.getitem, box, 0)
    replay = log.replay([])
    assert replay([old]) == [] and replay([new]) is None


def test_which_objects_are_one_must_stay_so():
    x, y = torch.ones(2), torch.ones(2)
    apart, together = logged(x, y).replay([]), logged(x, x).replay([])
    assert apart(y, x) == [] and apart(x, x) is None
    assert together(y, y) == [] and together(x, y) is None


def test_plain_data_is_compared_in_bulk():
    log = logged(items := list(range(100)))
    log.same(tuple, items)
    replay = log.replay([])
    assert replay(list(range(100))) == [] and replay(list(range(1, 101))) is None


def test_an_object_that_no_read_gave_spoils_the_log():
    for use in (Log.register_of, lambda log, value: log.read(len, value)):
        log = Log()
        use(log, [1])
        assert log.replay([]) is None


@pytest.mark.parametrize(
    "mode",
    [
        *(torch.no_grad, torch.inference_mode, torch.autograd.forward_ad.dual_level),
        *(lambda: torch.autocast("cpu"), lambda: torch.device("meta"), torch.overrides.BaseTorchFunctionMode),
        lambda: torch.utils.flop_counter.FlopCounterMode(display=False),
    ],
)
def test_another_mode_is_a_miss(mode):
    import torch.utils.flop_counter  # noqa: F401

    replay = Log().replay([])
    with mode():
        assert replay() is None
    assert replay() == []


def test_a_list_is_checked_only_as_far_as_the_step_looks():
    items, w = [None] * 50 + [2], torch.ones(2)

    def step():
        passed_on = (lambda each: each)(items)
        return w * passed_on[-1] if items else w

    replay = replay_of(step)
    items[:-1] = range(70)
    assert replay(step)[0].tolist() == [2, 2]
    items.append(3)
    assert replay(step) is None


def test_work_on_weights_is_done_again_with_its_history_and_only_after_the_checks():
    w, settings = torch.ones(2, requires_grad=True), {"power": 2}

    def step():
        with torch.no_grad():
            scale = w.sum()
        return (w * scale) ** settings["power"]

    replay = replay_of(step)
    w = torch.full((2,), 3.0, requires_grad=True)
    assert torch.autograd.grad(replay(step)[0].sum(), w)[0].tolist() == [2 * 3 * 36] * 2
    settings["power"], saved = 3, []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        assert replay(step) is None and not saved


def test_names_and_text_never_become_code(capsys):
    name = "x'); print('ran') #\n"
    box = types.SimpleNamespace(**{name: {name: name}})
    step = lambda: getattr(box, name)[name]  # noqa: E731
    replay = replay_of(step)
    assert replay(step) == [name] and not capsys.readouterr().out
    assert not any("ran" in str(part) for part in (*replay.__code__.co_consts, *replay.__code__.co_names))


def new_code():
    return compile("0", "<a step>", "eval")


def hitting(number):
    return lambda root: [] if root == number else None


def test_a_cache_is_bounded_and_keeps_what_hit_last():
    kept, code = Cache(), new_code()
    for number in range(100):
        kept.add(code, "key", hitting(number), number)
        assert kept.find(code, "key", 0) == (0, [])
    assert len(kept) == cache.MOST_ENTRIES and kept.find(code, "key", 1) is None
    for key in range(100):
        kept.add(code, key, hitting(0), None)
    assert len(kept) == cache.MOST_KEYS
    codes = [new_code() for _ in range(cache.MOST_CODES + 1)]
    for each in codes:
        kept.add(each, "key", hitting(0), None)
    assert len(kept) == cache.MOST_CODES


def test_entries_go_with_their_code():
    kept, code = Cache(), new_code()
    kept.add(code, "key", hitting(0), None)
    del code
    gc.collect()
    assert not len(kept)


def test_a_step_that_always_misses_is_seldom_logged():
    kept, code, logged_calls = Cache(), new_code(), 0
    for _ in range(1000):
        assert kept.find(code, "key", None) is None
        logged_calls += kept.wants(code, "key")
        kept.add(code, "key", None, None)
    assert 16 < logged_calls < 32
