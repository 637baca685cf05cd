"""Random whole loops, fused and as written. `--first SEED --count 1` runs one again."""

import argparse
import linecache
import random
import sys
import textwrap
import time
import warnings
from collections import Counter
from unittest import mock

import torch
from support.fusing import compare, observe

import anyorder
from anyorder._bridge import choice

_PRELUDE = """
import math
from collections import deque
from types import SimpleNamespace
import torch
import torch.nn.functional as F

def run(x, h, w):
    T, B, H = x.shape
    x, start, steps = x * 1, h, x.unbind()
    xb, gains = x.transpose(0, 1), [0.5 + k / 8 for k in range(T)]
"""
# Each gives an index `t` of x, and some also a step `x_t`.
_HEADS = [
    *["for t in range(T):"] * 4,
    "for t in range(1, T):",
    "for t in range(1, T - 1):",
    "for t in range(0, T, 2):",
    "for t in reversed(range(T)):",
    "for t in range(T - 2, -1, -1):",
    "for t in (reversed(range(T)) if B > 1 else iter(range(T))):",
    "for t, x_t in zip(*[range(T), reversed(steps)]):",
    "for t, x_t in enumerate(x):",
    "for t, x_t in enumerate(steps):",
    "for t, x_t in enumerate(xb.unbind(1)):",
    "for t, x_t in enumerate(reversed(x.unbind(0))):",
    "for t, x_t in enumerate(x[1:], 1):",
    "for x_t, t in zip(x, reversed(range(T))):",
    "for t, (x_t, _) in enumerate(zip(x, xb.split(1, dim=1))):",
]
_READS = [
    *("x[t]", "xb[:, t]", "x[t - 1]", "x[-t]", "xb[..., t, :]", "x[t : t + 1][0]", "steps[t]", "x[t // 2]"),
    *("x[t, :1]", "x[min(t + 1, T - 1)]", "x[0]", "x.select(0, t)", "start", "w[0]", "x[T - 1 - t]"),
]
_RISKY_READS = ["x[t + 1]", "x[: t + 1].mean(0)", "xb[:, t : t + 2].sum(1)", "steps[t + 1]"]
_NUMBERS = [
    "t",
    "0.9**t",
    "(t % 3)",
    "gains[t]",
    "math.cos(t)",
    "1 / (t + 1)",
    "(t > 2)",
    "0.5",
    "(T - t) / T",
]
_TESTS = ["t > 0", "t == 0", "t", "t < 2", "t >= 0", "T > 4", "t % 2", "t == T - 1", "t in (0, 1)", "t < T"]
_TESTS += ["(t == 0) is True"]


class _Writer:
    def __init__(self, seed):
        self._random = random.Random(seed)
        self._setup, self._after, self._results = [], [], []
        self._values, self._numbers, self._tests, self._writes = [], list(_NUMBERS), list(_TESTS), []

    def _pick(self, *choices):
        return self._random.choice(choices)

    def _rarely(self, odds=0.08):
        return self._random.random() < odds

    def _value(self, depth=2):
        if not depth:
            pool = _RISKY_READS if self._rarely(0.01) else self._pick(_READS, self._values, self._values)
            return self._pick(*pool)
        a, b, n = (
            self._value(depth - 1),
            self._value(self._random.randrange(depth)),
            self._pick(*self._numbers),
        )
        forms = [
            f"({a} + {b}).sin()",
            f"torch.tanh({a} @ w) * {b}",
            f"({a} * {n}).cos()",
            f"({n} * 0.1 - {a})",
        ]
        forms += [f"torch.lerp({a}, {b}, 0.3)", f"({a} - {b}.mean(0))", f"({a} + {b}.detach())"]
        forms += [f"torch.where({a} > 0, {b}, {n} / 9)", f"({a} + torch.tensor([{n}, 0.5, t])).sin()"]
        return f"({a} + torch.rand(H))" if self._rarely(0.03) else self._pick(*forms)

    def _state(self, name):
        """Adds a way to keep a value from one step to the next."""
        first = self._pick("h", "h * 2", "h.clone()", "torch.zeros_like(h)", "w[0]", "h.float().double()")
        kinds = [
            (f"{name} = {first}", name, f"{name} = {{}}"),
            (f"{name} = {first}", name, f"{name} = {{}}"),
            (f"{name} = {first}", name, f"{name} = h * {{}}; {name} += h"),
            (f"{name} = h * 2", name, f"{name} += h; {name} = {{}}"),
            (f"{name} = h * 2", name, f"{name} -= {{}}; {name} = {name} / 2"),
            (f"{name} = None", f"(h if {name} is None else {name})", f"{name} = {{}}"),
            (f"{name} = 0", f"({name} + h)", f"{name} += {{}} + h"),
            (
                f"{name} = h.clone()",
                f"({name} * 1)",
                self._pick(f"{name} += {{}}", f"{name}.mul_(0.5).add_({{}})"),
            ),
            (f"{name} = ({first}, h)", f"{name}[1]", f"{name} = ({{}}, {name}[0])"),
            (f"{name} = ({first}, h)", f"({name}[0] * {name}[1])", f"{name} = ({{}}, {name}[1])"),
            (f"{name} = [{first}, h]", f"{name}[{self._pick(0, 1)}]", f"{name}[{self._pick(0, -1)}] = {{}}"),
            (f"{name} = [{first}, h]", f"sum({name})", f"{name} = [{{}} - each for each in {name}]"),
            (f"{name} = SimpleNamespace(v={first})", f"{name}.v", f"{name}.v = {{}}"),
            (f"{name} = SimpleNamespace()", f"getattr({name}, 'v', h)", f"{name}.v = {{}}"),
            (f"{name} = {{'v': {first}}}", f"{name}['v']", f"{name}.update(v={{}})"),
            (f"{name} = [h, {first}]", f"{name}[{self._pick(-1, -1, -2, 0)}]", f"{name}.append({{}})"),
            (f"{name} = [{first}]", f"{name}[0]", f"{name}.insert(0, {{}})"),
            (f"{name} = deque([{first}], 2)", f"{name}[0]", f"{name}.append({{}})"),
            (
                f"{name} = {first}\ndef set_{name}(v):\n    nonlocal {name}\n    {name} = v",
                name,
                f"set_{name}({{}})",
            ),
        ]
        setup, value, write = self._pick(*kinds)
        self._setup.append(setup)
        self._values.append(value)
        self._writes += [write] * self._pick(1, 1, 1, 2)
        self._results += [name] * (not self._rarely(0.3))
        if self._rarely(0.15):
            self._setup.append(f"old_{name} = {name}")
            self._results.append(f"old_{name}")

    def _output(self, name):
        if self._rarely(0.3):
            self._setup.append(
                f"{name} = {self._pick('torch.zeros_like(x)', 'xb.new_ones(B, T, H).transpose(0, 1)')}"
            )
            self._writes.append(
                f"{name}[{self._pick('t', 't', 't, :', 'T - 1 - t', 't : t + 1', 't - 1')}] = {{}}"
            )
            self._values += [f"({name}[t - 1] + 1)"] * self._rarely()
            self._results.append(name)
            return
        is_tuple = self._rarely(0.15)
        self._setup.append(f"{name} = {'()' if is_tuple else self._pick('[]', '[]', '[h]')}")
        ways = [
            "{0}.append({{}} + h)",
            "{0} += [{{}} + h]",
            "{0}.extend([h, {{}} + h])",
            "{0} = {0} + [{{}} + h]",
        ]
        write = ("{0} += ({{}} + h,)" if is_tuple else self._pick(*ways[:1], *ways)).format(name)
        self._writes.append(write.replace(" + h", "") if self._rarely(0.5) else write)
        self._numbers += [f"len({name})"] * self._rarely(0.2)
        self._tests += [name] * self._rarely(0.3)
        if self._rarely(0.2):
            change = self._pick(f"len({name})", f"{name}[-1]", f"{name}[2].mul_(2)")
            self._after.append(f"with torch.no_grad():\n    {change}")
        part, axis = self._pick("", "", "[::-1]", "[1:]", "[:-1]", "[-2:]"), self._pick(0, 1, -1)
        joined = f"torch.{self._pick('stack', 'cat')}({name}{part}, {self._pick('', 'dim=')}{axis})"
        self._results += self._pick(
            [joined], [joined], [name], [joined, f"{name}[-1]"], [joined, joined, name]
        )

    def _counter(self, name):
        start, change = self._pick(
            (0, "+= 1"), (1.0, "*= 0.9"), (0, "+= t"), (0.0, "+= 0.1"), (-1, "= t"), (0, "+= 0.5")
        )
        self._setup.append(f"{name} = {start}")
        self._writes.append(f"{name} {change}")
        self._numbers.append(name)
        self._tests += [f"{name} > 0"]
        self._results.append(name)

    def _statement(self, write):
        line = write.replace("{}", self._value(self._pick(0, 1, 1, 2)))
        if self._rarely(0.12):
            other = f"\nelse:\n    {write.replace('{}', self._value(1))}" * self._rarely(0.5)
            return f"if {self._pick(*self._tests)}:\n    {line}{other}"
        if self._rarely(0.05):
            return f"{self._pick('for _ in range(2):', 'with torch.no_grad():')}\n    {line}"
        return line

    def source(self):
        head = self._pick(*_HEADS)
        self._values += ["x_t"] * ("x_t" in head)
        for kind, counts in (
            (self._state, (1, 1, 2, 3)),
            (self._output, (0, 1, 1, 2)),
            (self._counter, (0, 0, 1)),
        ):
            for number in range(self._pick(*counts)):
                kind(f"{kind.__name__[1:]}{number}")
        self._random.shuffle(self._writes)
        body = [f"y = {self._value(1)}"]
        self._values += ["y", "y"]
        body += map(self._statement, self._writes)
        odd = [f"if {self._pick(*self._tests)}:\n    {self._pick('continue', 'break', 'return y, t')}"]
        odd += ["if y.sum() > 3:\n    break", "x[t] = y + h", "x[0] += y", "y *= 2", "start = y + h"]
        if self._rarely(0.15):
            body.insert(self._random.randint(1, len(body)), self._pick(*odd))
        self._results += self._pick([], [], ["y"], ["t"], ["y", "t"])
        lines = [*self._setup, head, textwrap.indent("\n".join(body), "    "), *self._after]
        lines += [self._pick("y *= 2", "x *= 2")] * self._rarely(0.12) + [
            f"return {', '.join([*self._results, 'x', 'start'])}"
        ]
        return _PRELUDE + textwrap.indent("\n".join(lines), "    ") + "\n"


def check(seed, backend="eager"):
    """Returns what became of the loop. Raises, with its source, if the fused function differs."""
    source, name, namespace = _Writer(seed).source(), f"<loop {seed}>", {"__name__": "random_loop"}
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), namespace)
    sizes = random.Random(seed)
    steps, batch, width = sizes.choice([3, 5, 7, 7, 8, 10]), sizes.choice([1, 2, 3]), 3
    torch.manual_seed(seed)
    shapes = (steps, batch, width), (batch, width), (width, width)
    args = [torch.randn(shape, dtype=torch.float64).requires_grad_() for shape in shapes]
    try:
        return _verdict(namespace["run"], args, backend)
    except Exception as error:
        raise AssertionError(f"Seed {seed}, {shapes[0]}: {error!r}\n{source[len(_PRELUDE) :]}") from error
    finally:
        del linecache.cache[name]


def _verdict(function, args, backend):
    with mock.patch.dict(choice._USUAL, cpu=backend):  # Forcing it would make an error of each fallback.
        for order in (2, 0):  # Autograd refuses some of the changes in place.
            if _error_of(function, args, order) is None:
                account, warned = compare(function, *args, order=order, tolerance=1e-7)
                is_fused = any(loop.reason is None for loop in account.loops)
                return "fused" if is_fused else "warned" if warned else "silent"
        expected, found = [_error_of(each, args, 0) for each in (function, anyorder.fuse(function))]
        # Only autograd objects to a change of what was unbound, and a fused loop selects its steps instead.
        is_excused = found is None and "Unbind" in str(expected)
        assert is_excused or type(found) is type(expected), f"{found!r} is raised for {expected!r}"
        return "raises"


def _error_of(function, args, order):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", anyorder.FallbackWarning)
            observe(function, args, order)
    except (RuntimeError, IndexError, ValueError, NameError) as error:
        return error
    return None


def main():
    parser = argparse.ArgumentParser(prog="make fuzz-loops", description=__doc__)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    torch.set_num_threads(1)
    verdicts, start = Counter(), time.process_time()
    for done, seed in enumerate(range(options.first, options.first + options.count), 1):
        try:
            verdicts[check(seed, "eager" if seed % 200 else "cpu")] += 1
        except AssertionError as error:
            verdicts["DISAGREED"] += 1
            print(error, flush=True)
        if done % 250 == 0 or done == options.count:
            print(f"{done} loops in {time.process_time() - start:.0f} s: {dict(verdicts)}", flush=True)
    sys.exit(verdicts["DISAGREED"] > 0)


if __name__ == "__main__":
    main()
