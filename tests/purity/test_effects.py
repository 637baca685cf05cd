"""Whatever could carry state from one step to the next is refused before it happens."""

import abc
import collections
import functools
import itertools
import operator
import random
import sys
import time
import types
import warnings

import numpy as np
import pytest
import torch
from support.watching import collecting, name_of, watch

from anyorder._lowering.refusal import HasEffect, Unfusable

TOTAL = 0


class Counting:
    """Each of its special methods counts its calls."""

    calls = 0

    def _count(self, *_):
        self.calls += 1
        return 1

    __hash__ = __eq__ = __lt__ = __len__ = __index__ = __float__ = __radd__ = __contains__ = _count
    __call__ = __next__ = __getitem__ = __array__ = __neg__ = __enter__ = __exit__ = _count
    size = property(_count)

    def __repr__(self):
        return str(self._count())

    def __iter__(self):
        return self


class Mapping(dict):
    calls = 0

    def __missing__(self, key):
        self.calls += 1


class Finalised:
    def __del__(self):
        World.finalised += 1


class World:
    finalised = 0

    def __init__(self):
        self.list, self.dict, self.set, self.array = [2, 1], {"a": [1]}, {1}, np.zeros(3)
        self.queue, self.defaults, self.mapping = (
            collections.deque([1]),
            collections.defaultdict(int),
            Mapping(),
        )
        self.iterator, self.count, self.generator = iter(range(9)), itertools.count(), (n for n in range(9))
        self.object, self.space, self.numbers = (
            Counting(),
            types.SimpleNamespace(t=0),
            np.random.default_rng(0),
        )
        self.objects = np.empty(1, dtype=object)
        self.objects[0] = self.object
        self.cached = functools.lru_cache(lambda n: n)
        self.module = torch.nn.Linear(1, 1)
        t = 0

        def tick(by=1):
            nonlocal t
            t += by
            return t

        self.tick = tick

    def state(self):
        return repr(
            [
                (self.list, self.dict, self.set, self.array, self.queue, self.defaults, self.mapping.calls),
                (next(self.iterator), next(self.count), next(self.generator), self.object.calls, self.space),
                (self.numbers.random(), self.cached.cache_info(), self.tick(0), TOTAL, World.finalised),
                (self.module.training, self.module.bias is None),
            ]
        )


CASES = [
    lambda w: w.list.append(1),
    lambda w: list.append(w.list, 1),
    lambda w: w.list.sort(),
    lambda w: w.dict["a"].append(1),
    lambda w: w.dict.get("a").clear(),
    lambda w: dict(w.dict).pop("a").pop(),
    lambda w: max([w.list]).pop(),
    lambda w: sum([], w.list).pop(),
    lambda w: w.dict.update(b=1),
    lambda w: w.dict.setdefault("b"),
    lambda w: w.set.add(2),
    lambda w: w.queue.rotate(),
    lambda w: w.defaults["new"],
    lambda w: "%(new)s" % w.defaults,  # noqa: UP031
    lambda w: "{new}".format_map(w.defaults),
    lambda w: types.MappingProxyType(w.defaults)["new"],
    lambda w: w.mapping["new"],
    lambda w: operator.itemgetter("new")(w.defaults),
    lambda w: operator.iadd(w.list, [1]),
    lambda w: operator.ior(w.set, {2}),
    lambda w: operator.iadd(w.array, 1),
    lambda w: operator.iadd(w.array[1:], 1),
    lambda w: np.asarray(w.array).fill(1),
    lambda w: w.array.reshape(3, 1).T.__setitem__(0, 1),
    lambda w: np.add(w.array, 1, out=w.array),
    lambda w: np.add(np.ones(3), 1, out=(w.array,)),
    lambda w: np.exp(w.array, w.array),
    lambda w: np.cumsum([1.0, 2, 3], 0, None, w.array),
    lambda w: np.add.accumulate(np.ones(3), out=w.array),
    lambda w: np.ones((2, 3)).sum(0, None, w.array),
    lambda w: np.dot(np.ones((3, 3)), np.ones(3), w.array),
    lambda w: np.concatenate([np.ones(3)], out=w.array),
    lambda w: np.add.at(w.array, 0, 1),
    lambda w: np.copyto(w.array, 1),
    lambda w: setattr(w.array.view(), "real", 1),
    lambda w: next(w.iterator),
    lambda w: w.count.__next__(),
    lambda w: w.generator.send(None),
    lambda w: functools.partial(next, w.count)(),
    lambda w: [n for n in w.iterator if n],
    lambda w: [*w.generator],
    lambda w: next(zip(w.count, w.list, strict=False)),
    lambda w: next(enumerate(iterable=w.count)),
    lambda w: next(iter(w.iterator)),
    lambda w: list(itertools.islice(w.count, 1)),
    lambda w: list(itertools.chain.from_iterable([w.iterator])),
    lambda w: sum(w.iterator),
    lambda w: 3 in w.iterator,
    lambda w: set(w.iterator),
    lambda w: dict([w.iterator]),
    lambda w: [].extend(w.generator),
    lambda w: collections.deque(w.generator),
    lambda w: "".join(w.generator),
    lambda w: {}.keys() | w.generator,
    lambda w: max(*w.iterator),
    lambda w: list(map(w.list.append, [1])),
    lambda w: list(filter(w.tick, [1])),
    lambda w: sorted([1], key=w.tick),
    lambda w: functools.reduce(w.object, [1, 2]),
    lambda w: collections.defaultdict(w.tick)[0],
    lambda w: w.tick(),
    lambda w: w.cached(1),
    lambda w: {w.object},
    lambda w: {(1, w.object): 1},
    lambda w: w.dict.get(w.object),
    lambda w: w.object in w.list,
    lambda w: [w.object] == [1],
    lambda w: w.list.index(w.object),
    lambda w: sorted([w.object, w.object]),
    lambda w: 1 if w.object else 0,
    lambda w: w.list[w.object],
    lambda w: w.list[: w.object],
    lambda w: w.list * w.object,
    lambda w: range(w.object),
    lambda w: float(w.object),
    lambda w: sum([w.object]),
    lambda w: f"{w.object}",
    lambda w: str([w.object]),
    lambda w: str(KeyError(w.object)),
    lambda w: "{0.size}".format(w.object),  # noqa: UP030, UP032
    lambda w: hasattr(w.object, "size"),
    lambda w: next(w.object),
    lambda w: np.array(w.object),
    lambda w: -w.objects,
    lambda w: torch.zeros(w.object),
    lambda w: torch.ones(3)[w.object],
    lambda w: torch.ones(3).apply_(w.tick),
    lambda w: torch.ones(3) + w.object,
    lambda w: setattr(w.space, "t", w.space.t + 1),
    lambda w: vars(w.space).update(t=1),
    lambda w: delattr(w.space, "t"),
    lambda w: setattr(World, "finalised", 1),
    lambda w: setattr(sys.modules[__name__], "TOTAL", 1),
    lambda w: setattr(w.module, "bias", None),
    lambda w: w.module.train(not w.module.training),
    lambda w: Finalised(),
    lambda w: w.numbers.random(),
]
case = collecting(CASES)


@case
def a_global(w):
    global TOTAL
    TOTAL += 1


@case
def swallowing(w):
    try:
        w.list.append(1)
    except BaseException:
        return


@case
def unpacking(w):
    _a, _b = w.iterator


@case
def entering(w):
    with w.object:
        pass


@case
def delegating(w):
    def inner():
        yield from w.iterator

    next(inner())


@case
def a_dropped_generator(w):
    def inner():
        try:
            yield
        finally:
            w.tick()

    next(inner())


@case
def a_borrowed_dict(w):
    own = Counting()
    own.__dict__ = vars(w.space)
    own.t = 1


@pytest.mark.parametrize("step", CASES, ids=name_of)
def test_an_effect_is_refused_before_it_happens(step):
    world, untouched = World(), World().state()
    with pytest.raises(Unfusable) as caught:
        watch(step, world)
    assert not caught.value.reason.startswith("raises")
    assert caught.value.place.file == __file__
    assert world.state() == untouched


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda: CASES.append(1), "appends to a list that it did not make"),
        (lambda: random.random(), "calls random.random, which"),
        (lambda: random.uniform(0, 1), r"calls random\.(Random\.)?uniform"),
        (lambda: np.random.rand(), "rand"),
        (lambda: time.time(), "calls time.time"),
        (lambda: print(), "calls print"),
        (lambda: warnings.warn("no", stacklevel=1), "warn"),
        (lambda: open(__file__), "open"),  # noqa: SIM115
        (lambda: torch.manual_seed(1), "calls"),
        (lambda: torch.ones(1).set_(torch.ones(2)), "set_"),
    ],
)
def test_a_refusal_names_the_effect_and_its_line(step, words):
    with pytest.raises(HasEffect, match=words) as caught:
        watch(step)
    assert caught.value.place == (__file__, step.__code__.co_firstlineno)
    assert caught.value.remedy


def test_an_array_that_a_tensor_may_share_is_no_longer_the_steps_own():
    def step():
        array = np.zeros(2)
        tensor = torch.from_numpy(array)
        array[0] = 1
        return tensor

    with pytest.raises(HasEffect, match="NumPy array"):
        watch(step)


def test_a_cache_gives_what_it_holds_even_if_that_is_stale():
    scale = [1]
    cached = functools.cache(lambda n: n * scale[0])
    cached(2)
    scale[0] = 5
    assert watch(lambda: cached(2)) == 2


class Colliding:
    """It has the hash of 1."""

    calls = 0

    def __hash__(self):
        return 1

    def __eq__(self, other):
        self.calls += 1
        return False


@pytest.mark.parametrize(
    "step",
    [
        lambda mapping, members: mapping.get(1),
        lambda mapping, members: mapping[1],
        lambda mapping, members: 1 in mapping,
        lambda mapping, members: 1 in members,
        lambda mapping, members: members.isdisjoint([1]),
        lambda mapping, members: members.copy().add(1),
    ],
    ids=name_of,
)
def test_a_key_that_is_already_there_is_not_asked(step):
    key = Colliding()
    with pytest.raises(Unfusable, match="Colliding"):
        watch(step, {key: 0}, {key})
    assert key.calls == 0


@pytest.mark.parametrize("is_of_a_subclass", [False, True])
def test_a_subclass_hook_is_an_effect_until_its_answer_is_cached(is_of_a_subclass):
    calls, base = [], abc.ABCMeta("Base", (), {})

    class Hooked(base):
        @classmethod
        def __subclasshook__(cls, other):
            calls.append(other)
            return other is int

    asked = base if is_of_a_subclass else Hooked
    with pytest.raises(HasEffect, match="__subclasshook__"):
        watch(lambda: isinstance(1, asked))
    assert not calls
    assert isinstance(1, asked)
    assert watch(lambda: isinstance(1, asked))
    assert calls == [int]


def test_classes_that_their_metaclass_calls_equal_are_not_confused():
    class Alike(type):
        def __eq__(cls, other):
            return isinstance(other, Alike)

        def __hash__(cls):
            return 0

    first, second = (Alike("Scaled", (), {"scale": scale})() for scale in (1, 2))
    with pytest.raises(Unfusable, match="metaclass"):
        watch(lambda: first.scale + second.scale)
