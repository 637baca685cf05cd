"""What random steps are made of.

A piece sets `r` from `a` and `b`. All three are (B, H) tensors of the dtype `D`, and `a` may be a carry, an
input or a view. `w` is (H, H), `v` is (H,) and `rows` is (B, H). `@@` becomes a number that keeps one piece's
names apart from another's, and `outer` becomes `global` or `nonlocal`.
"""

from typing import NamedTuple


class Piece(NamedTuple):
    body: str
    setup: str = ""
    sees_all_rows: bool = False  # Its meaning would then depend on what padded rows hold.
    change: str = ""  # What the program may do between two calls.


def _pieces(*entries, **traits):
    return [Piece(*[entry] if isinstance(entry, str) else entry, **traits) for entry in entries]


_LINEAR = "m@@ = nn.Linear(H, H, dtype=D)\n"
_FUNCTION = (
    "class Scale@@(torch.autograd.Function):\n"
    "    @staticmethod\n    def forward(ctx, x):\n        ctx.save_for_backward(x)\n        return x / 2\n"
    "    @staticmethod\n    def backward(ctx, g):\n        return {}"
)

ARITHMETIC = _pieces(
    "r = torch.tanh(a @ w + b)",
    "r = a * b.sigmoid() + v",
    "r = torch.lerp(a, b, v.sigmoid())",
    "r = 0.5 * a - b * rows",
    "r = (a * b).softmax(-1)",
    "r = torch.where(a > 0.1, a, b.sin())",
    "r = a.flip(-1) + b.roll(1, 1)",
    "r = (w @ a.T).T",
    "r = torch.einsum('bi,bj,ij->bj', a, b, w).tanh()",
    "r = a.cumsum(1) / H",
    "r = F.layer_norm(a + v, (H,), eps=0.1)",
    "r = torch.stack([a, b]).mean(0)",
    "p, q = torch.cat([a, b], 1).tanh().chunk(2, 1)\nr = p * q",
    "r = a.reshape(-1).cos().view(B, H)",
    "r = a - b.sum(-1, keepdim=True) / a.shape[-1]",
    "r = a",
    "r = rows",
    "r = v.expand(B, H)",
    "r = a * (w @ w.T).diagonal().exp().reciprocal()",
    ("r = m@@(a, b)", "m@@ = nn.GRUCell(H, H, dtype=D)"),
    ("r = m@@(a)", "m@@ = nn.Sequential(nn.Linear(H, 2, dtype=D), nn.Tanh(), nn.Linear(2, H, dtype=D))"),
)

PYTHON = _pieces(
    "r = a\nfor i in range(2):\n    r = r * 0.5 + i * b",
    "parts = []\nfor i, p in enumerate((a, b)):\n    parts.append(p / (i + 2))\nr = sum(parts)",
    "table = {'a': a}\ntable['b'] = b\nr = table.pop('a') - table.get('c', table['b']).cos()",
    "r = functools.reduce(operator.add, map(torch.sin, [a, b]))",
    "r = torch.stack([p * math.sqrt(i + 1) for i, p in enumerate(a.unbind(1))], 1)",
    "box = types.SimpleNamespace(value=a)\nbox.value = box.value + b\nr = box.value / 2",
    "r = a + b if a is b else a - b",
    "r = a + b if a.dim() == 2 and a.size(0) == len(b) else a - b",
    "k = 0\ndef bump():\n    nonlocal k\n    k += 1\n    return k\nr = a / bump() + b / bump()",
    "r = a * float(np.exp(-1)) + np.float32(0.25) * 2",
    "try:\n    r = {}['a']\nexcept KeyError:\n    r = a - b",
    "assert torch.isfinite(a).all()\nr = a + 1",
    ("r = a * options@@['rate'] + options@@.get('shift', 0.25)", "options@@ = {'rate': 0.7}"),
    ("r = a * torch.from_numpy(table@@).to(D)", "table@@ = np.linspace(0.5, 1, H)"),
    (
        "r = a * o@@.gain",
        "class O@@:\n    @property\n    def gain(self):\n        return v.tanh()\no@@ = O@@()",
    ),
    ("r = m@@(a)", _LINEAR + "m@@.register_forward_hook(lambda m, args, out: out.tanh())"),
    ("r = m@@(a)", _LINEAR + "m@@.register_forward_pre_hook(lambda m, args: args[0] * 2)"),
    ("r = m@@(a)", _LINEAR + "nn.utils.parametrize.register_parametrization(m@@, 'weight', nn.Tanh())"),
    ("r = m@@(a)", "m@@ = nn.BatchNorm1d(H, dtype=D).eval()"),
    "r = nn.Softmax(1)(nn.Tanh()(a)) + b",
    "r = a + torch.ones(H).type(b.type())",
)

TYPES = _pieces(
    "r = (a.double() * 1e9 + 1 - a.double() * 1e9 + b).to(D).round() * 0 + a",
    "r = (a.float() * b.double()).to(D)",
    "r = a + (v.float() + torch.tensor(0.5, dtype=torch.float64)).to(D)",
    "r = a * (b > 0.1) + (a < 0.2).sum(1, keepdim=True)",
    "k = (a * 3 + 0.137).long()\nr = b + (k * k - k // 2 + k % 3).to(D) / 8",
    "k = (a > 0.1).long() + 2**40\nr = b + (k * 3 + 1) % 5",
    "k = (a > 0.1).to(torch.uint8) * 200\nr = b + (k + k).to(D) / 256",
    "k = (a > 0.1).int() - 2\nr = b + torch.div(k * 3, 2, rounding_mode='trunc')",
    "r = a * ((a > 0.1) ^ (b > 0.2) | ~(b < 0.9))",
    "r = w[(a > 0.1).sum(1) % H] + b",
    "r = a.gather(1, (b > 0.1).long() * (H - 1))",
    "r = F.one_hot((a > 0.1).sum(1) % H, H) * b",
    ("r = a + m@@((b > 0.1).sum(1))", "m@@ = nn.Embedding(H + 1, H, dtype=D)"),
)

DERIVATIVES = _pieces(
    "r = a.detach()",
    "r = a.detach() * b",
    "r = a + ((a > 0.1).to(D) - a).detach()",
    "r = a.data * v.detach() + b",
    "with torch.no_grad():\n    k = a.sigmoid()\nr = k * b",
    "with torch.no_grad():\n    k = v * 2\nr = k * a",
    "with torch.no_grad():\n    r = a + b",
    "with torch.no_grad():\n    with torch.enable_grad():\n        k = a * v\n    r = k + 1\nr = r * k",
    "r = a * 1\nwith torch.no_grad():\n    r.clamp_(-0.3, 0.3)",
    "r = a * v\nr.detach().mul_(0.5)",
    "r = (a * b).detach_() + a",
    "with torch.no_grad():\n    k = F.dropout(a.to(D), training=False)\nr = k * b",
    "with torch.no_grad():\n    k = (a * 2).T.contiguous()\nr = k.T * b",
    "r = a.abs().sqrt()",
    "r = a.relu().sqrt() + b",
    "r = (a * a).sum(1, keepdim=True).sqrt() + b",
    "r = a.norm(dim=1, keepdim=True) + b",
    "r = torch.zeros_like(a).sqrt() + b",
    "r = (a.detach() * 0).sqrt() * b",
    "unused = (a * 0).log()\nr = b + 1",
    "r = a.abs() ** 1.5",
) + _pieces(
    ("r = Scale@@.apply(a) + b", _FUNCTION.format("-2 * g * ctx.saved_tensors[0]")),
    ("r = a * Scale@@.apply(v)", _FUNCTION.format("g.tanh()")),
    sees_all_rows=True,
)

IN_PLACE = _pieces(
    "r = a + b\nr *= 0.5\nr += v",
    "r = a.clone()\nr[:, 0] = b[:, -1]",
    "r = a.clone()\nr[:, :1].mul_(2)",
    "r = a * 1\nfirst = r[:, :1]\nr.add_(b)\nr = r * first",
    "r = a + 0\nr.T[0] += 1",
    "r = a + b\nr[r > 0.4] = 0",
    "r = a - b\nalias = r\nalias.relu_()",
    "r = a * 2\nr.view_as(b).sub_(b)",
    "r = a * 2\nr.contiguous().add_(1)",
    "r = a * 2\nr.to(D).add_(1)",
    "r = a * 2\nr[:, torch.tensor(0)].add_(1)",
    "r = a * 2\nr.reshape(-1).neg_()",
    "r = a.new_zeros(B, H)\nfor i in range(H):\n    r[:, i] = a[:, i] * b[:, 0]",
    "r = torch.zeros(B, H, dtype=D)\nr += a\nr[:, -1] -= b[:, 0]",
    "mask = torch.zeros(H, dtype=D)\nmask[0] = 1\nr = a * mask",
    "k = v.clone()\nk.mul_(2)\nr = a * k",
    "r = rows.detach().clone()\nr.copy_(a).add_(b, alpha=2)",
    "r = torch.empty_like(a).fill_(0.3).addcmul_(a, b)",
    "r = (a + b).unsqueeze_(0).squeeze_(0)",
    "r = a + b\ntorch.einsum('ij->ji', r).mul_(2)",
    "r = a + b\ntorch.atleast_3d(r).add_(1)",
    "r = torch.ones(B, H, dtype=D)\nbox = [r]\nr *= a\nr = box[0] + b",
    "r = F.hardtanh(a + b, -0.77, 0.77, inplace=True)",
)

CACHES = _pieces(
    ("if 'k' not in cache@@:\n    cache@@['k'] = v.exp()\nr = a * cache@@['k']", "cache@@ = {}"),
    ("outer first@@\nif first@@ is None:\n    first@@ = 0.5\n    a = -a\nr = a * first@@", "first@@ = None"),
    ("r = a + ramp@@(H)", "@functools.cache\ndef ramp@@(n):\n    return torch.arange(n, dtype=D) / n"),
    (
        "r = a * o@@.gain",
        "class O@@:\n    @functools.cached_property\n"
        "    def gain(self):\n        return v.cos()\no@@ = O@@()",
    ),
    ("o@@.rate = 0.5\nr = a * o@@.rate", "o@@ = types.SimpleNamespace(rate=1.0)"),
    ("r = a * rates@@['k'] + 1", "rates@@ = collections.defaultdict(float)"),
    ("r = m@@(a)", "m@@ = nn.LazyLinear(H, dtype=D)"),
    ("r = m@@(a)", _LINEAR + "prune.l1_unstructured(m@@, 'weight', 0.5)"),
) + _pieces(("r = a + cache@@.setdefault('first', b)", "cache@@ = {}"), sees_all_rows=True)

MIXING = _pieces(
    "r = a - b.mean(0)",
    "r = a.roll(1, 0) + b",
    "r = (a @ b.T).softmax(1) @ a",
    "r = a + b[0]",
    "r = a / (1 + b.square().sum())",
    "r = a.T.reshape(B, H)",
    "r = a.T + b if B == H else a.cumsum(0)",
    "r = a + b.sum(1) if B == H else a.flip(0)",
    "r = a.clone()\nr[0] = b[-1]",
    sees_all_rows=True,
) + _pieces("r = a + torch.arange(B)[:, None]", "r = torch.stack([row * v for row in a])")

EFFECTS = _pieces(
    ("outer n@@\nn@@ += 1\nr = a / n@@", "n@@ = 0"),
    ("o@@.t += 1\nr = a if o@@.t % 2 else b", "o@@ = types.SimpleNamespace(t=0)"),
    ("C@@.calls += 1\nr = a", "class C@@:\n    calls = 0"),
    ("log@@.append(len(log@@))\nr = a + b", "log@@ = []"),
    ("count@@['k'] += 1\nr = a / count@@['k']", "count@@ = collections.Counter()"),
    ("queue@@.rotate()\nr = a * queue@@[0]", "queue@@ = collections.deque([0.5, -1.0, 0.25])"),
    ("flag@@[0] = not flag@@[0]\nr = a if flag@@[0] else -a", "flag@@ = [False]"),
    ("r = a / next(it@@)", "it@@ = itertools.count(1)"),
    ("r = a * next(it@@, 0.5)", "it@@ = iter([0.1, 0.2])"),
    ("r = a * next(it@@)", "it@@ = (1 / i for i in range(1, 99))"),
    ("r = a\nfor k in it@@:\n    r = r * k\n    break", "it@@ = iter([0.1, 0.2, 0.3])"),
    ("r = a / tick@@()", "def tick@@(seen=[]):\n    seen.append(0)\n    return len(seen)"),
    (
        "r = a / o@@.now",
        "class O@@:\n    t = 0\n    @property\n    def now(self):\n"
        "        self.t += 1\n        return self.t\no@@ = O@@()",
    ),
    ("array@@[0] += 1\nr = a / float(array@@[0])", "array@@ = np.zeros(1)"),
    ("np.add(array@@, 1, out=array@@)\nr = a / array@@.sum()", "array@@ = np.zeros(2)"),
    ("decay@@.mul_(0.5)\nr = a + decay@@", "decay@@ = torch.ones(H, dtype=D)"),
    ("decay@@.view(-1)[:1] += 1\nr = a + decay@@", "decay@@ = torch.ones(H, dtype=D)"),
    ("decay@@.data.sub_(0.1)\nr = a + decay@@", "decay@@ = tensor(H)"),
    ("torch.from_numpy(array@@).add_(1)\nr = a / array@@[0]", "array@@ = np.zeros(1)"),
    ("torch.as_tensor(decay@@).to(D).neg_()\nr = a + decay@@", "decay@@ = torch.ones(H, dtype=D)"),
    ("torch.add(decay@@, 1, out=decay@@)\nr = a + decay@@", "decay@@ = torch.ones(H, dtype=D)"),
    ("torch.einsum('i->i', decay@@).add_(1)\nr = a + decay@@", "decay@@ = torch.ones(H, dtype=D)"),
    "mask = torch.zeros(H, dtype=D)\nr = a + mask\nmask += 1\nr = r * mask",
    ("r = m@@(a)", _LINEAR + "nn.utils.spectral_norm(m@@)"),
) + _pieces(
    ("log@@.append(a)\nr = a + b", "log@@ = []"),
    ("r = a + o@@.last\no@@.last = b", "o@@ = types.SimpleNamespace(last=0.0)"),
    ("o@@.last = torch.zeros(B, H)\no@@.last.add_(a.detach())\nr = b", "o@@ = types.SimpleNamespace()"),
    ("o@@.last = a * 2\nr = b", "o@@ = types.SimpleNamespace()"),
    (
        "r = m@@(a)",
        _LINEAR + "m@@.seen = []\nm@@.register_forward_hook(lambda m, _, out: m.seen.append(out))",
    ),
    ("total@@.add_(a.detach().sum(0))\nr = b + total@@ / 8", "total@@ = torch.zeros(H, dtype=D)"),
    ("scratch@@[:] = a.detach()\nr = b + scratch@@", "scratch@@ = torch.zeros(B, H, dtype=D)"),
    ("r = m@@(torch.cat([a, b + 1]))[:B]", "m@@ = nn.BatchNorm1d(H, eps=0.1, dtype=D)"),
    "a += 0.5\nr = a + b",
    "a.detach()[:, 0] = 0.25\nr = a + b",
    "r = a if a.sum() > 0.123 else b",
    "r = a * math.tanh(b.sum().item())",
    sees_all_rows=True,
)

DRAWS = _pieces(
    "r = a if random.random() < 0.5 else b",
    "r = a * random.choice([0.5, -1.0])",
    "order = [a, b]\nrandom.shuffle(order)\nr = order[0]",
    "r = a + np.random.rand()",
    ("r = a + rng@@.gauss(0, 1)", "rng@@ = random.Random(1)"),
    ("r = a + torch.as_tensor(rng@@.normal(size=H), dtype=D)", "rng@@ = np.random.default_rng(1)"),
    ("r = a + torch.rand(H, dtype=D, generator=rng@@)", "rng@@ = torch.Generator().manual_seed(1)"),
    "r = a + torch.rand(b.shape, dtype=D)",
    "r = a + torch.rand(())",
    "r = a + b * F.dropout(torch.ones(b.shape, dtype=D))",
)

ERRORS = _pieces(
    ("outer n@@\nn@@ += 1\nif n@@ == 2:\n    raise KeyError('second step')\nr = a", "n@@ = 0"),
    ("r = a * list@@.pop()", "list@@ = [0.5, 0.25]"),
    "r = a @ torch.ones(H + 1, H, dtype=D)",
    "r = a + undefined",
    "try:\n    r = a.view(B * H + 1)\nexcept RuntimeError:\n    r = b",
) + _pieces(
    "assert (a < 1.03).all(), 'too large'\nr = a + b",
    "if (a > 1.03).any():\n    raise ValueError('too large')\nr = a + b",
    "r = a.gather(1, (b > 1.03).long() * H)",
    "r = a + 1 // (b < 1.03).long()",
    "try:\n    r = a.gather(1, (b > 1.03).long() * H)\nexcept RuntimeError:\n    r = b",
    sees_all_rows=True,
)

# Each family, and how often it is drawn.
FAMILIES = [
    (ARITHMETIC, 20),
    (PYTHON, 14),
    (TYPES, 12),
    (DERIVATIVES, 18),
    (IN_PLACE, 14),
    (CACHES, 5),
    (MIXING, 5),
    (EFFECTS, 8),
    (DRAWS, 2),
    (ERRORS, 2),
]

# How a step reaches a piece: a definition around BODY, which returns `r`, and the call.
ROUTES = [
    ("def f@@(a, b):\n    BODY", "f@@(a, b)"),
    ("def f@@(*, a, b=None):\n    BODY", "functools.partial(f@@, b=b)(**{'a': a})"),
    (
        "def make@@():\n    def f(a, b):\n        BODY\n    return f\nf@@ = {'f': [make@@()]}",
        "f@@['f'][0](a, b)",
    ),
    ("class K@@:\n    def f(self, a, b):\n        BODY\nk@@ = K@@()", "k@@.f(a, b)"),
    ("class K@@:\n    @staticmethod\n    def f(a, b):\n        BODY", "K@@().f(a, b)"),
    ("class K@@:\n    @classmethod\n    def f(cls, a, b):\n        BODY", "getattr(K@@, 'f')(a, b)"),
    (
        "class K@@:\n    def __getitem__(self, pair):\n        a, b = pair\n        BODY\nk@@ = K@@()",
        "k@@[a, b]",
    ),
    (
        "class K@@:\n    def __init__(self, *pair):\n        self.pair = pair\n"
        "    @property\n    def value(self):\n        a, b = self.pair\n        BODY",
        "K@@(a, b).value",
    ),
    ("class K@@(nn.Module):\n    def forward(self, a, b):\n        BODY\nk@@ = K@@()", "k@@(a, b)"),
    (
        "def hook@@(module, args, out):\n    a, b = out\n    BODY\n"
        "k@@ = nn.Identity()\nk@@.register_forward_hook(hook@@)",
        "k@@((a, b))",
    ),
    (
        "def f@@(a, b):\n    BODY\n"
        "def each@@(*pair):\n    with contextlib.nullcontext():\n        yield f@@(*pair)",
        "[*each@@(a, b)][0]",
    ),
]
