"""Harmless Python gives under the watcher what it gives natively."""

import abc
import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import logging
import math
import operator
import re
import types
import typing

import numpy as np
import pytest
from support.watching import collecting, name_of, watch

LIST, DICT, ARRAY = [3, 1, 2], {"a": 1, "b": 2}, np.arange(6.0).reshape(2, 3)
COUNTS, ORDERED = collections.defaultdict(int, a=1), collections.OrderedDict(x=1, y=2)
LOGGER, PATTERN = logging.getLogger("purity"), re.compile(r"(\d+)")
Pair = collections.namedtuple("Pair", "h c")


class State(typing.NamedTuple):
    h: int
    c: int = 5


@dataclasses.dataclass
class Point:
    x: int
    y: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.y.append(self.x)


@dataclasses.dataclass(frozen=True, slots=True, order=True)
class Frozen:
    x: int


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Level(enum.IntEnum):
    LOW = 1


class Doubling:
    def __set_name__(self, owner, name):
        self.name = "_" + name

    def __get__(self, instance, owner):
        return self if instance is None else 2 * getattr(instance, self.name)

    def __set__(self, instance, value):
        setattr(instance, self.name, value)


class Base(abc.ABC):
    scale = 3
    doubled = Doubling()

    def __init__(self, value):
        self.value = self.doubled = value

    @abc.abstractmethod
    def describe(self):
        return "base"

    @classmethod
    def make(cls, value):
        return cls(value * cls.scale)


class Number(Base):
    def __init__(self, value, *, extra=0):
        super().__init__(value + extra)

    def describe(self):
        return (lambda: self.value)(), super().describe()

    @classmethod
    def make(cls, value):
        return super().make(value + 1)

    @staticmethod
    def half(x):
        return x / 2

    @property
    def square(self):
        return self.value**2

    @square.setter
    def square(self, value):
        self.value = math.isqrt(value)

    @functools.cached_property
    def cube(self):
        return self.value**3

    def __getattr__(self, name):
        if name.startswith("plus"):
            return self.value + int(name[4:])
        raise AttributeError(name)

    def __add__(self, other):
        return Number(self.value + other) if isinstance(other, int) else NotImplemented

    def __radd__(self, other):
        return Number(other + self.value + 100)

    def __imul__(self, other):
        self.value *= other
        return self

    def __neg__(self):
        return Number(-self.value)

    def __eq__(self, other):
        return isinstance(other, Number) and self.value == other.value

    def __lt__(self, other):
        return self.value < other.value

    def __index__(self):
        return self.value

    def __len__(self):
        return self.value

    def __getitem__(self, index):
        return range(self.value)[index]

    def __call__(self, x):
        return x * self.value

    def __repr__(self):
        return f"Number({self.value})"


class Countdown:
    def __init__(self, n):
        self.n = n

    def __iter__(self):
        return self

    def __next__(self):
        if not self.n:
            raise StopIteration
        self.n -= 1
        return self.n


class Options(dict):
    def __missing__(self, key):
        return key * 2

    __getattr__ = dict.__getitem__


class Logged:
    def __init__(self, log, swallow=False):
        self.log, self.swallow = log, swallow

    def __enter__(self):
        self.log.append("in")
        return self

    def __exit__(self, kind, error, traceback):
        self.log.append(kind)
        return self.swallow


class Failure(ValueError):
    def __init__(self, code):
        super().__init__(f"failed with {code}")
        self.code = code


def signature(a, b=2, /, c=3, *rest, d, e=5, **others):
    return a, b, c, rest, d, e, others


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return type(error)


@functools.lru_cache(maxsize=8)
def remembered(n, scale=1):
    return n * scale


N = Number(4)
CASES = [
    lambda: (1 + 2 * N.value, 7 // N.value, 2**-N.value, ~N.value, +N.value, 1 < N.value <= 4, not LIST),
    lambda: (LIST and DICT, [] or LIST, LIST[0] if DICT else 0, LIST is None, 2 in LIST, "c" not in DICT),
    lambda: (LIST[1:], LIST[::-1], LIST[-1], [*LIST, *DICT], {**DICT, "c": 3}, {*LIST, 9}, {1, 2, 3}),
    lambda: ([x * y for x in LIST for y in range(x) if y], {x: -x for x in LIST}, {x % 2 for x in LIST}),
    lambda: [f() for f in [lambda x=x: x + y for x in LIST for y in LIST]],  # noqa: B023
    lambda: (sum(x for x in LIST), sum([0.1] * 10), sum([(1,), (2,)], ()), sum([N]).value),
    lambda: (sorted(LIST, key=lambda x: -x), sorted([N, Number(1)]), max(DICT, key=DICT.get), min(3, 1, 2)),
    lambda: (
        max([], default=7),
        any(x > 2 for x in LIST),
        all(LIST),
        list(reversed(LIST)),
        list(reversed(N)),
    ),
    lambda: (list(map(Number.half, LIST)), list(filter(None, [0, N])), dict(zip(DICT, LIST, strict=False))),
    lambda: (list(enumerate(Countdown(3), 1)), next(iter(LIST)), next(iter(()), 4), 2 in Countdown(3)),
    lambda: list(itertools.islice(itertools.chain(LIST, itertools.count(5)), 1, 6)),
    lambda: (list(itertools.accumulate(LIST)), list(itertools.product(LIST, repeat=2)), math.prod(LIST)),
    lambda: list(itertools.chain.from_iterable(itertools.starmap(range, itertools.repeat((1, 3), 2)))),
    lambda: (functools.reduce(operator.mul, LIST, 2), functools.partial(signature, 1, d=4)(5, e=0)),
    lambda: (operator.itemgetter(0, 2)(LIST), operator.attrgetter("square.real")(N), divmod(7, 2), pow(2, 3)),
    lambda: (signature(1, d=4), signature(*LIST, 7, 8, **DICT, d=0), signature(1, 2, d=3, c=9)),
    lambda: [
        error_of(signature, *args, **kwargs) for args, kwargs in [((), {}), ((1, 2, 3), {"c": 1, "d": 1})]
    ],
    lambda: (
        error_of(len),
        error_of(len, 1),
        error_of(N.describe, 1),
        error_of(lambda: 1 + "a"),
        error_of(3),
    ),
    lambda: (
        error_of(lambda: DICT["z"]),
        error_of(lambda: LIST[9]),
        error_of(lambda: N.z),
        error_of(int, "z"),
    ),
    lambda: (f"{N} {N.value:>4} {'a'!r} {LIST} {1.5:.{N.value}f}", "%d %s" % (1, "a"), "{}".format(LIST)),  # noqa: UP031, UP032
    lambda: (
        "-".join(str(x) for x in LIST),
        repr(LIST).split(),
        repr(N),
        PATTERN.match("12").group(1),
        hash((1, 2)),
    ),
    lambda: (math.sqrt(2), math.floor(2.5), round(2.567, 1), abs(-2), float("inf"), int(2.5), complex(1, 2)),
    lambda: (N.describe(), Number.make(1).value, N.half(3), N.square, N.doubled, N.plus3, Number(2).cube),
    lambda: (N + 1, 1 + N, -N, Number(4) == N, N != 4, Number(5) > N, LIST[Number(1)], bool(Number(0)), N(2)),
    lambda: (hasattr(N, "z"), getattr(N, "z", 1), list(N), vars(N)["value"], type(N).__name__, callable(N)),
    lambda: (
        isinstance(N, (int, Base)),
        isinstance(LIST, collections.abc.Sequence),
        issubclass(bool, int | str),
    ),
    lambda: (
        Pair(1, c=2)._replace(h=3),
        State(1).c,
        Pair(*LIST[:2])._asdict(),
        tuple(State(1)),
        State._fields,
    ),
    lambda: (Point(1), Point(1) == Point(1), Frozen(1) < Frozen(2), dataclasses.replace(Frozen(1), x=2)),
    lambda: (Colour(2).name, Colour.RED.value, Colour["RED"], {Colour.RED: 1}[Colour.RED], list(Colour)),
    lambda: (Level.LOW + 1, LIST[Level.LOW], Colour.RED == Colour.BLUE, Colour.RED in (Colour.BLUE,)),
    lambda: (
        Options(a=1).a,
        Options()["b"],
        COUNTS["a"],
        COUNTS.get("z"),
        list(ORDERED.items()),
        DICT | {1: 2},
    ),
    lambda: (
        dict.fromkeys(LIST),
        frozenset(LIST) & {1},
        DICT.keys() - {"a"},
    ),
    lambda: (types.SimpleNamespace(a=1).a, types.MappingProxyType(DICT)["a"], typing.cast(int, 1)),
    lambda: (
        np.sqrt(2.0),
        np.float32(2) * 3,
        ARRAY[1, 2],
        (ARRAY @ ARRAY.T).tolist(),
        ARRAY.shape,
        len(ARRAY),
    ),
    lambda: (np.linspace(0, 1, 3).sum(), np.asarray(ARRAY) is ARRAY, [row.max() for row in ARRAY], np.pi),
    lambda: (np.add.reduce(LIST), np.linalg.norm(ARRAY), ARRAY.dtype == np.float64, np.finfo(np.float32).eps),
    lambda: (remembered(2), remembered(2, scale=3), LOGGER.debug("nobody listens")),
]
case = collecting(CASES)


@case
def loops():
    total, n = [], 0
    while n < 6:
        n += 1
        if n == 2:
            continue
        for k in range(n):
            if k == 3:
                break
            total += [k]
        else:
            total.append(-1)
    return total


@case
def assignments():
    a, (b, *c), d = 1, LIST, 2
    a, b, d = d, a, b
    *e, f, g = range(5)
    if (h := a + b) > 1:
        del g
    c.append(h)
    return a, b, c, d, e, f, error_of(lambda: g), error_of(lambda: [x for x, _ in [LIST]])


@case
def own_containers():
    items, table, seen = list(LIST), dict(DICT), set()
    items[0] += 1
    items[1:2] = (x for x in range(3))
    del items[-1], table["a"]
    items.sort(reverse=True)
    table.setdefault("c", []).append(items.pop())
    table.update({"d": 1}, e=2)
    seen.add(1)
    seen |= {2}
    groups, queue = collections.defaultdict(list), collections.deque(LIST, maxlen=2)
    groups[1].append(2)
    queue.append(7)
    copies = LIST[:], LIST + LIST, LIST.copy(), sorted(LIST)
    for copy in copies:
        copy.append(0)
    return items, table, seen, groups, queue, copies, collections.OrderedDict(table)


@case
def own_arrays():
    array = np.zeros((2, 3))
    array[0] = 1
    array += ARRAY
    row = array[1]
    np.multiply(row, 2, out=row)
    return array.tolist()


@case
def own_instances():
    number = Number(2, extra=1)
    number *= 2
    number.value += 1
    number.doubled, number.note = number.value, 1
    number.square = 81
    del number.note
    return vars(number)


@case
def closures(start=1):
    def bump(by: int = 1, *, times: typing.Optional[int] = 2) -> tuple[int, int] | None:  # noqa: UP045
        nonlocal start
        start += by * times
        return start

    def twice(function: collections.abc.Callable[[int], int]):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs), function(*args, **kwargs)

        return wrapper

    return twice(bump)(3), start, twice(bump).__name__, bump.__qualname__


@case
def generators():
    log = []

    def inner():
        try:
            log.append((yield 1))
            yield 2
        finally:
            log.append("closed")
        return 3

    def outer():
        log.append((yield from inner()))
        yield from LIST
        yield from Countdown(2)

    def stopping():
        yield next(iter(()))

    first, second, third = outer(), inner(), inner()
    values = [next(first), first.send("sent"), *first, next(second), next(third)]
    second.close()
    return values, log, error_of(third.throw, KeyError()), error_of(list, stopping())


@case
def exceptions():
    log = []
    for divisor in (0, 1, "a", None):
        try:
            try:
                if divisor is None:
                    raise Failure(7) from None
                log.append(1 / divisor)
            except (ZeroDivisionError, KeyError):
                with contextlib.suppress(KeyError):
                    DICT["z"]
                raise
            else:
                continue
            finally:
                log.append("finally")
        except Failure as error:
            log.append((error.code, str(error)))
        except Exception as error:
            log.append(type(error))
    return log


@case
def returning_through_handlers():
    log = []

    def run(n):
        for _ in range(2):
            with Logged(log):
                try:
                    return 1 / n
                except ZeroDivisionError:
                    return -1
                finally:
                    log.append(n)

    return run(0), run(1), log


@case
def contexts():
    log = []

    @contextlib.contextmanager
    def managed():
        try:
            yield 5
        except KeyError:
            log.append("caught")

    with Logged(log, swallow=True) as outer, Logged(log):
        raise IndexError
    with managed() as five, contextlib.nullcontext():
        DICT["z"]
    return log, outer.swallow, five


@case
def patterns():
    def kind(value):
        match value:
            case 0 | None:
                return "nothing"
            case [first, *rest] if rest:
                return first, rest
            case {"a": a, **others}:
                return a, others
            case Point(x, y=[y]):
                return x, y
            case str(text):
                return text
            case Colour.RED:
                return "red"
        return "other"

    return [kind(value) for value in (None, LIST, [1], DICT, {"b": 1}, Point(2), "s", Colour.RED, 2.5)]


@case
def imports():
    import os.path
    from math import tau as turn

    return os.path.sep, turn


@pytest.mark.parametrize("function", CASES, ids=name_of)
def test_harmless_python_means_the_same(function):
    expected = function()
    assert repr(watch(function)) == repr(expected)
