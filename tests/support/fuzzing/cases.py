"""Draws what surrounds a cell: sizes, masks, strides, the machine's settings and a chain of transforms."""

from typing import NamedTuple

import torch
from hypothesis import strategies as st
from support.fuzzing.cells import Cell, cells
from support.fuzzing.expressions import FAMILIES

LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "batch first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1) if x.ndim > 1 else x,
    "step 2": lambda x: torch.stack([-x, x], -1)[..., 1],
    "gaps": lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
    "repeated first axis": lambda x: x[:1].expand(x.shape),
}


class Link(NamedTuple):
    """One transform. "backward" is `torch.autograd.grad`, and the others are `torch.func`'s."""

    kind: str
    arguments: tuple[int, ...]  # Those that it differentiates or maps.
    skipped_output: int | None


class Case(NamedTuple):
    cell: Cell
    chain: tuple[Link, ...]  # From the inside out.
    layouts: tuple[str, ...]  # One for each argument, then one for the cotangents.
    dtype: torch.dtype
    steps: int
    batch: int
    batched: bool
    reverse: bool
    padded: bool
    resets: str | None
    threads: int
    split_axis: str | None
    vector_bits: int
    guarded_side: str
    seed: int

    @property
    def order(self):
        return sum(link.kind != "vmap" for link in self.chain)

    def __repr__(self):
        lines = [f"{name} = {value}" for name, value in (self.cell._asdict() | self._asdict()).items()]
        return "\n".join([self.cell.source, *lines[1:5], *lines[6:]])


@st.composite
def cases(draw, backend="cpu", orders=(1, 1, 1, 1, 1, 2, 2, 3, 3, 0)):
    def pick(*options):
        return draw(st.sampled_from(options))

    cell = draw(cells(tuple(FAMILIES)))
    padded = pick(False, False, True)
    resets = pick(None, None, None, None, "to zero", "to a state") if cell.carries else None
    count = sum(map(len, cell[1:])) + len(cell.carries) * (resets == "to a state")

    def link(kind):
        chosen = [position for position in range(count) if pick(True, True, False) is (kind != "vmap")]
        return Link(kind, tuple(chosen or [pick(*range(count))]), pick(None, None, None, 0, -1))

    order = pick(*orders)
    outer = pick(0, 0, order, min(order, 1))
    chain = [link(pick("vjp", "jvp")) for _ in range(order - outer)]
    for _ in range(pick(0, 0, 0, 0, 0, 1, 1, 1, 2)):
        chain.insert(pick(*range(len(chain) + 1)), link("vmap"))
    return Case(
        cell,
        chain=(*chain, *[link("backward") for _ in range(outer)]),
        layouts=tuple(pick(*["dense"] * 6, *LAYOUTS) for _ in range(count + 1)),
        dtype=pick(torch.float64, torch.float32),
        steps=pick(2, 1, 3, 3, 4, 5 if order > 1 else 9),
        batch=pick(3, 1, 2, 4, 5, 7, 13, 19),
        batched=padded or resets is not None or pick(*[True] * 5, False),
        reverse=pick(False, True),
        padded=padded,
        resets=resets,
        threads=pick(1, 2, 2, 3, 4),
        split_axis=pick(None, "rows", "rows", "features", "groups"),
        vector_bits=pick(512, 256, 128),
        guarded_side=pick("end", "end", "start"),
        seed=draw(st.integers(0, 999)),
    )
