"""The section on what a warm call costs, chiefly where there is nothing to gain."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import anyorder
from anyorder.bench._processes import Step
from anyorder.bench._session import OURS, Contender, Session
from anyorder.bench._tables import Row, Table, difference, ratio
from anyorder.bench.census._packages import PACKAGES

# `fuse` looks for loops again once in so many calls, and the median of single calls would leave that out.
_CALLS = 32
_CRF = "pytorch-crf decode"

Call = Callable[[], Tensor | int]


class _Cost(NamedTuple):
    build: Callable[[bool], Call]  # Ours, or else the unfused call.
    launches: bool | None = False  # Whether a kernel is to run. None leaves that open.


def costs(session: Session) -> Iterator[Table]:
    """Warm calls of a small loop, and of code that is refused or has nothing to gain."""
    rows: list[Row] = []
    for name in COSTS if session.jobs is None or "infer" in session.jobs else ():
        if session.cells is not None and name not in session.cells:
            continue
        if name == _CRF and find_spec("torchcrf") is None:
            session.skip(f"{name}: pytorch-crf is not installed")
            continue
        labels = ("unfused", OURS.name)
        times = session.race(name, {x: Contender(OURS, partial(_step, name, x == OURS.name)) for x in labels})
        plain, ours = (1e3 * times[x] / _CALLS if x in times else None for x in labels)
        measured = {"unfused": plain, OURS.name: ours, "added": difference(ours, plain)}
        rows.append({"Code": name, **measured, "× faster": ratio(plain, ours)})
    caption = (
        f"Microseconds for a warm call in inference, as the mean of {_CALLS} in a row. The README's loop is "
        "at B, T, H = 32, 100, 8. The refused loops and the fallback of `scan` take 100 steps at B, H = 8, "
        "16. GPT-2 has two layers of width 64, and reads 32 tokens. The edit distance is of 40 by 40 numbers."
    )
    yield Table("The cost of a warm call", caption, rows)


def _step(name: str, is_ours: bool) -> Step:
    torch.manual_seed(0)
    build, launches = COSTS[name]
    call = build(is_ours)

    def step() -> dict[str, Tensor | int]:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore", anyorder.FallbackWarning)  # Some rows are there to be refused.
            return {"output": [call() for _ in range(_CALLS)][-1]}

    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", anyorder.FallbackWarning)
        account = anyorder.explain(call)
    if is_ours and launches not in (None, any(launch.backend != "loop" for launch in account.launches)):
        raise RuntimeError(f"it is meant to {'be fused' if launches else 'run as written'}, but: {account}")
    return step


def _calling(function: Callable[..., Tensor | int], is_ours: bool, *args: object) -> Call:
    return partial(anyorder.fuse(function) if is_ours else function, *args)


def _smoothing(steps: int, is_ours: bool) -> Call:
    def smooth(x: Tensor, decay: Tensor) -> Tensor:
        h: Tensor | int = 0
        ys = []
        for t in range(x.shape[1]):
            h = torch.tanh(decay * h + x[:, t])
            ys.append(h)
        return torch.stack(ys, dim=1)

    return _calling(smooth, is_ours, torch.randn(32, steps, 8), torch.rand(8))


def _refused(is_ours: bool) -> Call:
    def follow_the_mean(x: Tensor) -> Tensor:
        h = x[0]
        for t in range(len(x)):
            h = torch.tanh(h / 2 + x[: t + 1].mean(0))
        return h

    return _calling(follow_the_mean, is_ours, torch.randn(100, 8, 16))


def _refused_and_nested(is_ours: bool) -> Call:
    def follow_the_means(x: Tensor) -> Tensor:
        h = x[0]
        for start in range(0, len(x), 10):
            for t in range(start, start + 10):
                h = torch.tanh(h / 2 + x[: t + 1].mean(0))
        return h

    return _calling(follow_the_means, is_ours, torch.randn(100, 8, 16))


def _decoding(is_ours: bool) -> Call:
    case = PACKAGES["pytorch-crf", "decode"](False)
    return _calling(case.function, is_ours, *case.args)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


class _Gpt2(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(_Block(width, heads=4) for _ in range(2))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x)
        return F.linear(self.norm(x), self.tokens.weight)


def _transformer(is_ours: bool) -> Call:
    return _calling(_Gpt2(256, 32, 64).eval(), is_ours, torch.randint(256, (1, 32)))


def _edit_distance(is_ours: bool) -> Call:
    def distance(a: list[int], b: list[int]) -> int:
        row = list(range(len(b) + 1))
        for i in range(1, len(a) + 1):
            corner, row[0] = row[0], i
            for j in range(1, len(b) + 1):
                corner, row[j] = row[j], min(row[j] + 1, row[j - 1] + 1, corner + (a[i - 1] != b[j - 1]))
        return row[-1]

    return _calling(distance, is_ours, *torch.randint(5, (2, 40)).tolist())


def _fallback(is_ours: bool) -> Call:
    start, xs = torch.zeros(8, 16), torch.randn(100, 8, 16)

    def step(h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        h = torch.tanh(h / 2 + x * max(x[0].tolist()))
        return h, h

    def looped() -> Tensor:
        h, ys = start, []
        for x in xs:
            h, y = step(h, x)
            ys.append(y)
        return torch.stack(ys)

    return (lambda: anyorder.scan(step, start, xs)[1]) if is_ours else looped


COSTS = {
    "README loop": _Cost(partial(_smoothing, 100), launches=True),
    "refused loop": _Cost(_refused),
    "refused nested loop": _Cost(_refused_and_nested),
    _CRF: _Cost(_decoding, launches=None),
    "small GPT-2": _Cost(_transformer),
    "three steps": _Cost(partial(_smoothing, 3)),
    "edit distance": _Cost(_edit_distance),
    "fallback of scan": _Cost(_fallback),
}
