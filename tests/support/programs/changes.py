"""Pieces that read something which the program changes between two calls of the scan.

A change is a statement of a function that gets `call`, the number of calls so far.
"""

from support.programs.pieces import Piece

_LINEAR = "m@@ = nn.Linear(H, H, dtype=D)\n"
_CLASS = (
    "class P@@:\n    gain = 0.5\n    def f(self, a):\n        return a.sin()\n"
    "class O@@(P@@):\n    pass\no@@ = O@@()"
)
_BOX = "o@@ = types.SimpleNamespace(gain=0.5)"
_DEFAULTS = "def g@@(a, gain=0.5, *, shift=1):\n    return a * gain + shift"
_FUNCTION = (
    "class S@@(torch.autograd.Function):\n    gain = 2.0\n"
    "    @staticmethod\n    def forward(ctx, x):\n        return x * S@@.gain\n"
    "    @staticmethod\n    def backward(ctx, g):\n        return g * v.detach()"
)


def _each(body, setup, *changes):
    return [Piece(body, setup, change=change) for change in changes]


def _number(body, start, *values):
    return _each(body, f"n@@ = {start}", *[f"outer n@@\nn@@ = {value}" for value in values])


NUMBERS = [
    *_number("r = a * n@@", 0.5, "call / 7", "call", "v", "np.float32(0.25)", "True"),
    *_number("r = a * 0.5 + b * n@@", 0.5, "call / 7"),
    *_number("r = (1 - n@@) * a + b * (n@@ / 2)", 0.25, "call / 7"),
    *_number("r = a if n@@ > 0.3 else b * n@@", 0.25, "call / 7", "0.5"),
    *_number("r = a if n@@ else b", 0.0, "0.5", "None", "[]", "[0]"),
    *_number("r = a * math.exp(n@@) + n@@", 0.25, "call / 7"),
    *_number("r = a.clamp(max=n@@) * n@@", 0.25, "call / 7"),
    *_number("r = a * math.copysign(1, n@@)", 0.0, "-0.0"),
    *_number("r = a * (v * n@@).exp()", 0.25, "call / 7"),
    *_number("r = a * sum([n@@, 1]) * max(n@@, 0.2)", 0.1, "call / 7"),
    *_number("r = a / len(f'{n@@}')", 0.5, "0.125", "'text'"),
    *_number("r = a * {0.5: 1}.get(n@@, -1)", 0.5, "0.25"),
    *_number("r = a if n@@ in (0.5, 2) else b", 0.5, "0.25", "2"),
    *_number("r = torch.vmap(lambda row: row * n@@)(a)", 0.25, "call / 7"),
    *_number("r = a.roll(n@@, 1)", 0, "call"),
    *_number("r = a if isinstance(n@@, bool) else b", 1, "True", "1.0"),
    *_number("r = getattr(a, n@@)()", "'sin'", "'cos'"),
    *_number("r = n@@(a)", "torch.sin", "torch.cos", "F.softsign", "lambda a: a / call", "nn.Tanh()"),
    *_number("r = a * n@@.sum().item()", "torch.ones(2)", "torch.full((2,), call / 3)"),
    *_number("r = a * len(n@@.nonzero())", "torch.ones(2)", "torch.eye(2)[0]"),
    *_number("r = a[n@@, 0][:, None] + b", "torch.arange(B)", "torch.arange(B) * 1"),
    *_number("r = a if isinstance(b, n@@) else b", "(int, float)", "(int, torch.Tensor)"),
    *_number("r = n@@(a)", "functools.partial(torch.mul, other=2)", "functools.partial(torch.mul, other=3)"),
    *_number("r = n@@((a, b))", "operator.itemgetter(0)", "operator.itemgetter(1)"),
    *_number("r = a.clone()\nr[:, n@@] = 0", "slice(1)", "slice(1, None)"),
    *_number("r = n@@(a)", "v.mul", "v.add", "rows.mul"),
]

CONTAINERS = [
    *_each("r = a * c@@[0] + c@@[-1]", "c@@ = [0.5, 1]", "c@@[0] = call", "c@@.append(v)", "c@@.reverse()"),
    *_each("r = a * len(c@@)", "c@@ = [None]", "c@@.append(0)"),
    *_each("r = a * sum(c@@)", "c@@ = [0.1] * 12", "c@@[7] = call / 7", "c@@.pop()"),
    *_each("r = a * torch.tensor(c@@, dtype=D).sum()", "c@@ = [[0.5], [1.0]]", "c@@[1][0] = call / 7"),
    *_each("r = a + torch.stack(c@@).sum(0)", "c@@ = [v, v]", "c@@[1] = tensor(H)", "c@@.append(v)"),
    *_each("p, q = c@@\nr = a * p + q", "c@@ = (0.5, v)", "outer c@@\nc@@ = (v, call)"),
    *_each("r = a * c@@.get('k', 2)", "c@@ = {}", "c@@['k'] = call / 7", "c@@['other'] = 1"),
    *_each("r = a * c@@['k'][0]", "c@@ = collections.OrderedDict({'k': [1]})", "c@@['k'][0] = call + 1"),
    *_each("r = a * [*c@@.values()][0]", "c@@ = collections.OrderedDict(p=1, q=2)", "c@@.move_to_end('p')"),
    *_each("r = torch.add(a, b, **c@@)", "c@@ = {}", "c@@['alpha'] = call + 1"),
    *_each("r = a if 'k' in c@@ else b", "c@@ = set()", "c@@.add('k')"),
    *_each("r = a * c@@[0]", "c@@ = collections.deque([1, 2])", "c@@.rotate()"),
    *_each("r = a * c@@[1:][0]", "c@@ = [1, 2]", "c@@[1] = -call"),
    *_each("r = a * ([1] + c@@)[1]", "c@@ = [2]", "c@@[0] = -call"),
    *_each("r = a if c@@ == [1] else b", "c@@ = [1]", "c@@[0] = 2"),
    *_each("r = a * c@@['k']", "d@@ = {'k': 1}\nc@@ = types.MappingProxyType(d@@)", "d@@['k'] = -call"),
    *_each("r = a * sum(c@@)", "d@@ = {'k': 1}\nc@@ = d@@.values()", "d@@['k'] = -call"),
    *_each(
        "r = a * c@@.gain",
        "c@@ = collections.namedtuple('C', 'gain')(0.5)",
        "outer c@@\nc@@ = c@@._replace(gain=call / 7)",
    ),
    *_each("r = a * float(c@@[0])", "c@@ = np.ones(H)", "c@@[0] = call / 7"),
    *_each("r = a * torch.tensor(np.exp(c@@.T), dtype=D)", "c@@ = np.ones(H)", "c@@[-1] = call / 7"),
    *_each("r = a * c@@.shape[0]", "c@@ = np.ones(2)", "outer c@@\nc@@ = np.ones(3)"),
]

OBJECTS = [
    *_each("r = a * o@@.gain", _BOX, "o@@.gain = call / 7", "o@@.gain = v", "del o@@.gain"),
    *_each("r = a * getattr(o@@, 'extra', 2)", _BOX, "o@@.extra = -1"),
    *_each("r = a * len(vars(o@@))", _BOX, "o@@.extra = -1"),
    *_each(
        "r = o@@.f(a) * o@@.gain",
        _CLASS,
        *("P@@.gain = call / 7", "O@@.gain = -1", "o@@.gain = 2", "O@@.gain = property(lambda self: 3)"),
        *(
            "O@@.f = lambda self, a: a.cos()",
            "o@@.f = torch.cos",
            "P@@.f.__code__ = (lambda s, a: -a).__code__",
        ),
        "o@@.__class__ = type('Q', (P@@,), {'gain': 3})",
        "O@@.__bases__ = (type('Q', (P@@,), {'gain': 3}),)",
        "O@@.__getattribute__ = lambda o, name: 3 if name == 'gain' else object.__getattribute__(o, name)",
    ),
    *_each("r = super(O@@, o@@).f(a)", _CLASS, "P@@.f = lambda self, a: a.cos()"),
    *_each("r = a * O@@().gain", _CLASS, "O@@.__init__ = lambda self: setattr(self, 'gain', 3)"),
    *_each("r = a if callable(o@@) else b", _CLASS, "P@@.__call__ = print"),
    *_each("r = a if o@@ else b", _CLASS, "P@@.__len__ = lambda self: 0"),
    *_each(
        "r = a if isinstance(o@@, collections.abc.Sized) else b",
        _CLASS,
        "collections.abc.Sized.register(O@@)",
    ),
    *_each(
        "r = a * o@@.gain",
        "class O@@:\n    __slots__ = 'gain'\no@@ = O@@()\no@@.gain = 1",
        "o@@.gain = -call",
    ),
    *_each("r = a if o@@ is p@@ else b", _BOX + "\np@@ = o@@", "outer p@@\np@@ = types.SimpleNamespace()"),
    *_each("r = a if o@@ is p@@ else b", _BOX + "\np@@ = types.SimpleNamespace()", "outer p@@\np@@ = o@@"),
    *_each("r = a * v + b * u@@", "u@@ = v", "outer u@@\nu@@ = tensor(H)"),
    *_each("r = a if u@@ is v else b", "u@@ = v.clone()", "outer u@@\nu@@ = v"),
    *_each("r = a * getattr(u@@, 'gain', 2)", "u@@ = torch.ones(1)", "u@@.gain = 3"),
    *_each(
        "part = u@@.contiguous()\npart += 1\nr = a * part.sum()",
        "u@@ = torch.ones(2, 2, dtype=D).T",
        "outer u@@\nu@@ = torch.ones(2, 2, dtype=D)",
    ),
    *_each(
        "r = g@@(a)",
        _DEFAULTS,
        *("g@@.__defaults__ = (call / 7,)", "g@@.__kwdefaults__['shift'] = -call"),
        "g@@.__code__ = (lambda a, gain, *, shift: a - gain).__code__",
    ),
    *_each("r = a * lib@@.gain", "lib@@ = types.ModuleType('lib')\nlib@@.gain = 1", "lib@@.gain = -call"),
    *_each("r = a * abs(-2)", "", "globals()['abs'] = lambda n: n"),
    *_each(
        "r = a * c@@.get()",
        "import contextvars\nc@@ = contextvars.ContextVar('c')\nc@@.set(1)",
        "c@@.set(-call)",
    ),
    *_each("r = a * c@@.gain", "import threading\nc@@ = threading.local()\nc@@.gain = 1", "c@@.gain = -call"),
    *_each(
        "r = a * g@@()",
        _BOX + "\ng@@ = functools.cache(lambda: o@@.gain)\ng@@()",
        "o@@.gain = -call\ng@@.cache_clear()\ng@@()",
    ),
    *_each("if o@@.gain > 1:\n    o@@.gain += 1\nr = a * o@@.gain", _BOX, "o@@.gain = 2.0"),
    *_each("o@@.gain = 0.5\nr = a", _BOX, "o@@.gain = 2.0"),
    *_each(
        "o@@.gain = v * n@@\nr = a * o@@.gain",
        _BOX + "\nn@@, o@@.gain = 0.25, v * 2",
        "outer n@@\nn@@ = call / 7",
    ),
    *_each(
        "o@@.gain = 2\nr = a * d@@['gain']",
        _BOX + "\nd@@ = {'gain': 0.5}",
        "outer d@@\no@@.gain = 0.5\nd@@ = vars(o@@)",
    ),
    *_each("r = a * torch.func.grad(lambda p: (p * p).sum() * o@@.gain)(b)", _BOX, "o@@.gain = call / 7"),
    Piece("r = S@@.apply(a)", _FUNCTION, sees_all_rows=True, change="S@@.gain = call / 7"),
]

MODULES = [
    *_each(
        "r = m@@(a)",
        _LINEAR,
        *("m@@.weight = nn.Parameter(torch.randn(H, H, dtype=D))", "m@@.bias = None"),
        *("m@@.requires_grad_(False)", "m@@.forward = torch.sin", "prune.l1_unstructured(m@@, 'bias', 1)"),
        "m@@.register_forward_hook(lambda m, args, out: out.tanh())",
        "m@@.register_forward_pre_hook(lambda m, args: args[0] * 2)",
        "nn.utils.parametrize.register_parametrization(m@@, 'weight', nn.Tanh())",
        "outer m@@\nm@@ = nn.Linear(H, H, dtype=D)",
    ),
    *_each(
        "r = m@@(a)",
        _LINEAR + "hook@@ = m@@.register_forward_hook(lambda m, args, out: out.tanh())",
        "hook@@.remove()",
    ),
    *_each(
        "r = m@@(a)", "m@@ = nn.Sequential(nn.Tanh())", "m@@.append(nn.Sigmoid())", "m@@[0] = nn.Softsign()"
    ),
    *_each(
        "r = torch.func.functional_call(m@@, c@@, (a,))",
        _LINEAR + "c@@ = {'bias': v}",
        *("c@@['bias'] = tensor(H)", "c@@['weight'] = w", "m@@.weight = nn.Parameter(torch.eye(H, dtype=D))"),
    ),
    *_each("r = m@@(a)", _LINEAR + "prune.l1_unstructured(m@@, 'bias', 1)", "m@@.bias_mask = torch.ones(H)"),
    *_each("r = m@@(a)", "m@@ = nn.Dropout(1.0).eval()", "m@@.train(not m@@.training)"),
    *_each("r = m@@(a)", "m@@ = nn.LeakyReLU(0.1)", "m@@.negative_slope = call / 7"),
    *_each("r = m@@(a, b)", "m@@ = nn.RNNCell(H, H, dtype=D)", "m@@.nonlinearity = 'relu'"),
    *_each(
        "r = m@@(a)", "m@@ = nn.BatchNorm1d(H, dtype=D).eval()", "m@@.running_mean = torch.randn(H, dtype=D)"
    ),
]

CHANGING = NUMBERS + CONTAINERS + OBJECTS + MODULES
# Of what every program has.
COMMON = [
    "pass",
    "pass",
    "outer w\nw = tensor(H, H)",
    "outer w\nw = w.T",
    "outer rows\nrows = h0",
    "outer rows\nrows = rows.detach()",
]
