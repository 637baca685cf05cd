"""Writes a module whose `forward(x, h)` is a random loop, and returns a list of what the loop left."""

import random
import re
import textwrap

# In these three tables, a line is written only if the loop mentions its key.
_GLOBALS = {
    "SCALE": "SCALE = 0.5",
    "squash": "def squash(v, by=0.5):\n    return torch.tanh(by * v)",
    "halve": "def halve(v):\n    v.detach().mul_(0.5)",
    "progress": "def progress(items):\n    yield from items",
    "Record": "@dataclasses.dataclass\nclass Record:\n    value: torch.Tensor\n    done: bool = False",
    "Spike": """class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0.013).to(v.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0].square())""",
    "slope": """def slope(v, w):
    with torch.enable_grad():
        v = v if v.requires_grad else v.detach().requires_grad_()
        return torch.autograd.grad((v * w[0]).cos().sum(), v, create_graph=True)[0]""",
}
_MEMBERS = {
    "self.cell": "self.cell = nn.RNNCell(H, H)",
    "self.probe": "self.probe = nn.Linear(H, H)",
    "self.norm": "self.norm = nn.BatchNorm1d(H)",
    "self.biases": "self.biases = nn.ParameterList(torch.randn(H) for _ in range(16))",
    "self.mean": "self.register_buffer('mean', torch.randn(H))",
    "self.memory": "self.memory = torch.zeros(H)",
    "self.calls": "self.calls = 0",
    "self.gain": "self.gain = 0.7",
    "self.lag": "self.lag = 2",
    "self.flag": "self.flag = True",
    "self.options": "self.options = {'rate': 0.25}",
    "self.act": "self.act = torch.tanh",
    "self.relu": "self.relu = nn.ReLU(inplace=True)",
}
_LOCALS = {
    "w": "w = self.w",
    "start": "start = h",
    "steps": "steps = x.unbind()",
    "encoded": "encoded = [x_t * bias for x_t, bias in zip(x, self.biases)]",
    "xb": "xb = x.transpose(0, 1)",
    "gains": "gains = [0.5 + k / 8 for k in range(T)]",
    "grid": "grid = torch.linspace(0, 1, T)",
    "mask": "mask = x[:, 0, 0] > -0.5",
}
# Each gives an index `t` of x, and some also a step `x_t`.
_FOR_HEADS = [
    *["for t in range(T):"] * 8,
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
    "for t in progress(range(T)):",
]
# A head with the lines before it, and what ends each turn.
_WHILE_HEADS = [
    ("t = 0\nwhile t < T:", "t += 1"),
    ("t = T\nwhile t:\n    t -= 1", ""),
    ("t = 0\nwhile True:", "t += 1\nif t == T:\n    break"),
    ("trail = []\nwhile len(trail) < T:\n    t = len(trail)", "trail.append(y.detach())"),
    ("t, now = 0, 0.0\nwhile now < 0.1 * T - 0.05:", "now += 0.1\nt += 1"),
    ("t, now = 0, torch.zeros(())\nwhile now < 0.1 * T - 0.05:", "now = now + 0.1\nt += 1"),
    (
        "t, spent = 0, h.new_zeros(())\nwhile t < T and spent < 9.1:",
        "spent = spent + y.cos().mean().abs()\nt += 1",
    ),
    ("t, left = 0, h.abs() + 1\nwhile left.max().item() > 0.07 and t < T:", "left = left * 0.75\nt += 1"),
]
_READS = [
    *("x[t]", "xb[:, t]", "x[t - 1]", "x[-t]", "xb[..., t, :]", "x[t : t + 1][0]", "steps[t]", "x[t // 2]"),
    *("x[t, :1]", "x[min(t + 1, T - 1)]", "x[0]", "x.select(0, t)", "start", "w[0]", "x[T - 1 - t]"),
    *("x[t]", "(x[t] - self.mean)", "(x[t] - self.mean)", "x[t - self.lag]"),
    *("self.biases[t]", "encoded[t]"),
]
_RARE_READS = [
    *("x[t + 1]", "x[: t + 1].mean(0)", "xb[:, t : t + 2].sum(1)", "steps[t + 1]"),
]
_NUMBERS = [
    *("t", "0.9**t", "(t % 3)", "gains[t]", "math.cos(t)", "1 / (t + 1)", "(t > 2)", "0.5", "(T - t) / T"),
    *("SCALE", "self.gain", "self.options['rate']", "getattr(self, 'extra', 0.4)"),
]
_TESTS = [
    *("t > 0", "t == 0", "t", "t < 2", "t >= 0", "T > 11", "t in (0, 1)", "t < T", "(t == 0) is True"),
    *("self.flag", "self.flag", "self.training"),
]
_CHANGING_TESTS = [
    *("t % 2", "t % 5 == 4", "t == T - 1", "t > T // 2", "t == 6"),
    *("x[t].sum() > 0.1", "x[t, 0, 0].item() > 1", "grid[t] > 0.551", "mask[t]", "random.random() < 0.5"),
]
# No threshold is a round number, which a value could meet to within rounding.
_STATE_TESTS = [
    "{}.mean() > 0.137",
    "({} > -1.37).all()",
    "{}.abs().max().item() > 1.37",
    "t > 5 and {}.sum() > 0.37",
]
_FORMS = [
    *["({a} + {b}).sin()", "torch.tanh({a} @ w) * {b}", "({a} * {n}).cos()", "({n} * 0.1 - {a})"] * 2,
    *("torch.lerp({a}, {b}, 0.3)", "({a} - {b}.mean(0))", "({a} + {b}.detach())"),
    *("torch.where({a} > 0.013, {b}, {n} / 9)", "({a} + torch.tensor([{n}, 0.5, t])).sin()"),
    *("{a}.to(h.dtype)", "self.cell({a} + h, {b} - h)", "self.act({a})", "squash({a})"),
    "({a} + h).mT.contiguous().mT",
]
_RARE_FORMS = [
    *(
        "({a} + torch.rand(H))",
        "({a} * torch.randn(B, H))",
        "({a} + F.dropout(torch.ones(B, H), 0.3, self.training))",
    ),
    "({a} + torch.bernoulli(({b} + h).sigmoid().nan_to_num().contiguous()))",
    "({a} + torch.multinomial(({b} + h).nan_to_num().softmax(-1).contiguous(), 1))",
    *("({a} * Spike.apply({b}))", "slope({a} + h, w)", "self.norm(torch.cat([{a} + h, x[t], h]))[:B]"),
    "({a} * (t % 4) ** 2).square().sqrt()",  # Its derivative is not finite at every fourth step.
    "(lambda v: (lambda u: u * v)({a}))({b}).sin()",
]
# A way to keep a value: its start, a read and a write. `@s` is its name, and `@h` a first value.
_STATES = [
    *[("@s = @h", "@s", "@s = {}")] * 6,
    ("@s = @h", "@s", "@s = h * {}; @s += h"),
    ("@s = h * 2", "@s", "@s += h; @s = {}"),
    ("@s = h * 2", "@s", "@s -= {}; @s = @s / 2"),
    ("@s = old_@s = h * 2", "(@s + old_@s)", "@s += {}\nif t % 5 == 4:\n    @s = @s / 2"),
    ("self.@s = @s = h * 2", "(@s * 1)", "@s += {}\nif x[t, 0, 0] > 0.537:\n    @s = @s.sin()"),
    ("self.@s = @s = h * 2", "(@s * 1)", "@s += {}\n@s = @s.to(h.device)"),
    ("self.@s = @s = h * 2", "(@s * 1)", "@s += {}\n@s = @s.view(-1, H)"),
    ("self.@s = @s = dict(v=@h)", "@s['v']", "@s['v'] = {}\nif t % 3 == 2:\n    @s = dict(@s)"),
    ("@s = None", "(h if @s is None else @s)", "@s = {}"),
    ("@s = 0", "(@s + h)", "@s += {} + h"),
    ("@s = h.clone()", "(@s * 1)", "@s += {}"),
    ("@s = h.clone()", "(@s * 1)", "@s.mul_(0.5).add_({})"),
    ("@s = (@h, h)", "@s[1]", "@s = ({}, @s[0])"),
    ("@s = (@h, h)", "(@s[0] * @s[1]).sin()", "@s = ({}, @s[1])"),
    ("@s = [@h, h]", "@s[0]", "@s[0] = {}"),
    ("@s = [@h, h]", "@s[1]", "@s[-1] = {}"),
    ("@s = [@h, h]", "sum(@s)", "@s = [{} - each for each in @s]"),
    ("@s = (@h, h)", "@s[1]", "new = []\nfor each in @s:\n    new.append(({} + each).sin())\n@s = new"),
    ("@s = SimpleNamespace(v=@h)", "@s.v", "@s.v = {}"),
    ("@s = SimpleNamespace()", "getattr(@s, 'v', h)", "@s.v = {}"),
    ("@s = dict(v=@h)", "@s['v']", "@s.update(v={})"),
    ("@s = dict(v=@h, u=h)", "@s['u']", "@s = dict(v={}, u=@s['v'])"),
    ("@s = dict(v=@h, u=h)", "@s['v']", "@s['v'] = {}\n@s = @s.copy()"),
    ("@s = Record(@h)", "@s.value", "@s = Record({})"),
    ("@s = @h\ndef set_@s(v):\n    nonlocal @s\n    @s = v", "@s", "set_@s({})"),
    ("self.@s = @s = @h", "self.@s", "self.@s = {}"),
    ("@s = h.detach()\nself.register_buffer('@s', @s)", "self.@s", "self.register_buffer('@s', {})"),
    ("self.memory = @s = self.memory.detach().reshape(-1, H)[0]", "self.memory", "self.memory = {}"),
    ("@s = [@h]", "@s[0]", "@s.insert(0, {})"),
    ("@s = deque([@h], 2)", "@s[0]", "@s.append({})"),
    ("@s = [@h] * 3\n@s_at = 0", "@s[(@s_at - 2) % 3]", "@s[@s_at] = {}\n@s_at = (@s_at + 1) % 3"),
    ("@s = h.new_zeros(4, B, H)", "@s[(t + 1) % 4].clone()", "@s[t % 4] = {}"),
]
# Outputs that the loop also reads, in the same form, and how they are returned.
_TABLES = [
    ("@s = [h, @h]", "@s[-1]", "@s.append({} + h)", "torch.stack(@s[2:])"),
    ("@s = [h, h]", "@s[-2]", "@s.append({} + h)", "torch.stack(@s)"),
    ("@s = [h, h]", "@s[0]", "@s.append({} + h)", "torch.stack(@s)"),
    ("@s = [h] * 3", "torch.stack(@s[-3:]).mean(0)", "@s.append({} + h)", "torch.stack(@s, 1)"),
    ("@s = [h] * (T + 1)", "@s[t]", "@s[t + 1] = {} + h", "torch.stack(@s)"),
    ("@s = h.repeat(T + 1, 1, 1)", "@s[t].clone()", "@s[t + 1] = {}", "@s"),
    ("@s = torch.zeros_like(x)", "(@s[t - 1] + 1)", "@s[t] = {}", "@s"),
    ("@s = h.new_ones(B, T, H)", "@s[:, t - self.lag].clone()", "@s[:, t] = {}", "@s"),
    ("@s = h.new_ones(T + 3, B, H)", "@s[t : t + 3].mean(0)", "@s[t + 3] = {}", "@s"),
    ("@s = x * 1", "@s[t].clone()", "@s[t] += {}", "@s"),
    ("@s = h.new_zeros(T + 2, B, H)", "x[t]", "@s[t : t + 3] += {}", "@s"),
    ("@s = h[None]", "@s[-1]", "@s = torch.cat([@s, ({} + h)[None]])", "@s"),
    ("@s = h[:, :0]", "x[t]", "@s = torch.cat((@s, {} + h), 1)", "@s"),
    (
        "@s = h.new_zeros(T + 1, B, H + 1)",
        "@s[t, :, 1:].clone()",
        "row = {} + h\nfor j in range(H):\n"
        "    @s[t + 1, :, j + 1] = (row[:, j] + @s[t, :, j] - @s[t + 1, :, j]).sin()",
        "@s",
    ),
    (
        "@s, @s_at, @s_times = h.new_zeros(5, B, H), 0, [1, 4, 4, 6, 11]",
        "x[t]",
        "while @s_at < 5 and t >= @s_times[@s_at]:\n    @s[@s_at] = {}\n    @s_at += 1",
        "@s",
    ),
]
# What a step leaves besides states and outputs: its start, how it is written, and what is returned.
_EXTRAS = [
    *[("@s = 0", "@s = @s + {}.square().mean()", "@s")] * 2,
    *[("@s = 0", "@s += self.probe({}.detach()).square().mean()", "@s")] * 2,
    *[("", "self.@s = {}.softmax(-1)", "T")] * 2,
    ("", "self.@s = {}.detach()", "T"),
    ("", "self.calls += 1", "self.calls"),
    ("@s = []", "last_@s = Record({})\n@s.append(last_@s)", "(@s, last_@s)"),
    ("@s = []", "last_@s = dict(v={}.detach())\n@s.append(last_@s)", "(@s, last_@s)"),
    ("@s = []", "leaf = x[t].detach().requires_grad_()\n@s.append(leaf)\ny = y * leaf", "@s"),
    ("@s = []", "@s.append({}.sum().item())", "@s"),
]
# Rows of the tables above that only a loop with unusual Python may have.
_UNUSUAL = re.compile(
    r"progress|slope|bernoulli|multinomial|register_buffer|biases|encoded|new\.append|\.copy\(|% [34]\]"
    r"|sum\(\)\.item|leaf|deque|insert"
)
_HARD = ["while", "stop", "branch", "table", "inner", "unusual", "unusual"]
_FIRSTS = ["h", "h", "h * 2", "h.clone()", "torch.zeros_like(h)", "w[0]", "h.float().double()"]


class Dice(random.Random):
    def pick(self, *choices):
        return self.choice(choices)

    def rarely(self, odds=0.08):
        return self.random() < odds


def indented(*lines):
    return textwrap.indent("\n".join(filter(None, lines)), "    ")


def mentions(source, name):
    return re.search(rf"(?<![\w.]){re.escape(name)}\b", source) is not None


def _is_unusual(row):
    return isinstance(row, str | tuple) and _UNUSUAL.search(str(row)) is not None


def _needed(table, source):
    return [line for name, line in table.items() if mentions(source, name)]


class LoopWriter:
    def __init__(self, dice):
        self._rarely, self._dice = dice.rarely, dice
        self._setup, self._writes, self._after, self._results = [], [], [], []
        self._values, self._numbers, self._tests = [], list(_NUMBERS), list(_TESTS)
        # Few loops have two hard things, or a refusal of one would hide the faults of the other.
        self._hard = set(dice.sample(_HARD, dice.pick(0, 0, 0, 0, 0, 1, 1, 1, 1, 2)))

    def _pick(self, *choices):
        if "unusual" in self._hard:
            return self._dice.choice([*choices, *[each for each in choices if _is_unusual(each)] * 3])
        choice = self._dice.choice(choices)
        return self._pick(*choices) if _is_unusual(choice) else choice

    def _value(self, depth):
        if not depth:
            pool = _RARE_READS if self._rarely(0.02) else self._pick(_READS, self._values, self._values)
            return self._dice.choice(pool) if pool is self._values and pool else self._pick(*pool or _READS)
        a, b = self._value(depth - 1), self._value(self._dice.randrange(depth))
        forms = _RARE_FORMS if self._rarely(0.06) else _FORMS
        return self._pick(*forms).format(a=a, b=b, n=self._pick(*self._numbers))

    def _changing_test(self):
        return self._pick(*_STATE_TESTS if self._rarely(0.35) else _CHANGING_TESTS).format(self._value(0))

    def _row(self, table, name):
        first = self._pick(*_FIRSTS)
        return [part.replace("@s", name).replace("@h", first) for part in self._pick(*table)]

    def _state(self, name):
        setup, value, write = self._row(_STATES, name)
        self._setup.append(setup)
        self._values.append(value)
        self._writes += [write] * self._pick(1, 1, 1, 2)
        self._results += [name] * (not self._rarely(0.3))
        if self._rarely(0.15):
            self._setup.append(f"old_{name} = {name}")
            self._results.append(f"old_{name}")

    def _table(self, name):
        setup, value, write, result = self._row(_TABLES, name)
        self._setup.append(setup)
        self._values += [value] * 2
        self._writes.append(write)
        self._results.append(result)

    def _extra(self, name):
        setup, write, result = self._row(_EXTRAS, name)
        self._setup.append(setup)
        self._writes.append(write)
        self._results.append(result)

    def _output(self, name):
        if self._rarely(0.3):
            whole = self._pick("torch.zeros_like(x)", "xb.new_ones(B, T, H).transpose(0, 1)")
            self._setup.append(f"{name} = {whole}")
            place = self._pick(*["t", "t", "t, :", "T - 1 - t", "t : t + 1"] * 3, "t - 1")
            self._writes.append(f"{name}[{place}] = {{}}")
            self._results.append(name)
            return
        is_tuple = self._rarely(0.15)
        self._setup.append(f"{name} = {'()' if is_tuple else self._pick('[]', '[]', '[h]')}")
        ways = [*["@s.append({} + h)"] * 2, "@s += [{} + h]", "@s.extend([h, {} + h])", "@s = @s + [{} + h]"]
        write = ("@s += ({} + h,)" if is_tuple else self._pick(*ways)).replace("@s", name)
        self._writes.append(write.replace(" + h", self._pick(" + h", " + h", " + h", "", "", ".view(-1, H)")))
        self._numbers += [f"len({name})"] * self._rarely(0.2)
        self._tests += [name] * self._rarely(0.3)
        if self._rarely(0.1):
            change = self._pick(f"len({name})", f"{name}[-1]", f"{name}[2].mul_(2)", f"halve({name}[-1])")
            self._after.append(f"with torch.no_grad():\n    {change}")
        part, axis = self._pick("", "", "", "[::-1]", "[1:]", "[:-1]", "[:4]", "[-2:]"), self._pick(0, 1, -1)
        joined = f"torch.{self._pick('stack', 'cat')}({name}{part}, {self._pick('', 'dim=')}{axis})"
        others = [[name], [joined, f"{name}[-1]"], [joined, joined, name], [f"sum({name})"]]
        self._results += self._pick(*others) if self._rarely(0.3) else [joined]

    def _counter(self, name):
        start, change = self._pick(
            *((0, "+= 1"), (1.0, "*= 0.9"), (0, "+= t"), (0.0, "+= 0.1"), (-1, "= t"), (0, "+= 0.5")),
            (0, f"= ({name} + 1) % 3"),
        )
        self._setup.append(f"{name} = {start}")
        self._writes.append(f"{name} {change}")
        self._numbers.append(name)
        self._tests += [f"{name} > 0"]
        self._results.append(name)

    def _statement(self, write):
        line = write.replace("{}", self._value(self._pick(0, 1, 1, 2)))
        is_changing = "branch" in self._hard and self._rarely(0.5)
        if is_changing or self._rarely(0.08):
            other = f"\nelse:\n{indented(write.replace('{}', self._value(1)))}" * self._rarely(0.6)
            test = self._changing_test() if is_changing else self._pick(*self._tests)
            return f"if {test}:\n{indented(line)}{other}"
        if "inner" in self._hard and self._rarely(0.3):
            test = self._pick("n < 2", "n < t % 3", "n < 2 and y.mean() > 0.137")
            return f"n = 0\nwhile {test}:\n{indented('n += 1', line)}"
        if self._rarely(0.03):
            return f"{self._pick('for _ in range(2):', 'with torch.no_grad():')}\n{indented(line)}"
        return line

    def _forward(self):
        head, tail = self._pick(*_WHILE_HEADS) if "while" in self._hard else (self._pick(*_FOR_HEADS), "")
        self._values += ["x_t"] * ("x_t" in head)
        for kind, counts in (
            (self._state, (1, 1, 1, 2, 2, 3)),
            (self._table, [int("table" in self._hard)]),
            (self._output, (0, 1, 1, 1, 2)),
            (self._extra, (0, 0, 0, 0, 1, 2)),
            (self._counter, (0, 0, 0, 1)),
        ):
            for number in range(self._pick(*counts)):
                kind(f"{kind.__name__[1:]}{number}")
        self._dice.shuffle(self._writes)
        body = [f"y = {self._value(1)}"]
        self._values += ["y", "y"]
        body += map(self._statement, self._writes)
        if "stop" in self._hard:
            stop = self._pick(f"{tail}\ncontinue", "break", "break", "return y, t", "raise ValueError(t)")
            test = self._pick("", "t > 6 and ") + self._changing_test()
            body.insert(self._dice.randint(1, len(body)), f"if {test}:\n{indented(stop.strip())}")
        if self._rarely(0.04):
            odd = self._pick("x[t] = y + h", "x[0] += y", "y *= 2", "start = y + h", "w = w.contiguous()")
            body.insert(self._dice.randint(1, len(body)), odd)
        if self._rarely(0.12):
            self._after.append(self._pick("y *= 2", "x *= 2", "halve(y)", "self.relu(y)"))
        self._results += self._pick([], [], ["y"], ["t"], ["y", "t"], ["start"])
        loop = "\n".join(filter(None, [*self._setup, head, indented(*body, tail), *self._after]))
        changes_x = re.search(r"^ *x(\[\w\])? [+*]?= ", loop, re.MULTILINE) is not None
        loop += f"\nreturn [{', '.join(self._results + ['x'] * changes_x)}]"
        return indented("T, B, H = x.shape", "x = x * 1" * changes_x, *_needed(_LOCALS, loop), loop)

    def source(self):
        forward = self._forward()
        members = ["super().__init__()", "self.w = nn.Parameter(torch.randn(H, H) / 2)"]
        methods = ["def __init__(self, H=3):", indented(*members, *_needed(_MEMBERS, forward))]
        methods.append(f"\ndef forward(self, x, h):\n{forward}")
        model = f"class Model(nn.Module):\n{indented(*methods)}"
        return "\n\n\n".join([*_needed(_GLOBALS, forward), model])
