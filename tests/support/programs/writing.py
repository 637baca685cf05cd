"""Writes the source of a random program from a seed."""

import random
import re
import textwrap
from typing import NamedTuple

from support.programs.changes import CHANGING, COMMON
from support.programs.pieces import FAMILIES, ROUTES

_IMPORTS = """\
import collections, contextlib, dataclasses, functools, itertools, math, operator, random, types
import numpy as np, torch, torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
"""
MODES = {"backward": 14, "forward": 3, "no_grad": 1, "inference": 2}


class Program(NamedTuple):
    """`source` defines `step`, `init`, `xs`, `options` and `changes`, given `leaf`, which makes a tensor.

    If it defines `scope`, they are in what that generator yields. The axes are the batch's, in each leaf.
    """

    seed: int
    source: str
    carry_axes: tuple
    output_axes: tuple
    mode: str
    calls: int  # Each goes on from the last one's carry, once all the `changes` have been called.
    first_change: int  # The call before which they first are.


class _Extra(NamedTuple):
    """A further carry, `k`: how it starts, the value that the step reads from it, and what it becomes."""

    start: str
    read: str | None
    update: str
    axis: int | None = 0


_EXTRAS = [
    _Extra("START", "k", "{0}"),
    _Extra("START", "k", "{0}.detach()"),
    _Extra("START", "k", "k"),
    _Extra("START", "k", "h"),
    _Extra("h0", "k", "{0}"),
    _Extra("START", None, "{0}.abs().sqrt()"),
    _Extra("START", None, "k + {0}"),
    _Extra("torch.zeros(B, 1, dtype=torch.long) + 2**53", "(k % 3).to(D).expand(B, H)", "k + 1"),
    _Extra("torch.zeros(B, H, dtype=torch.bool)", "k.to(D)", "k ^ ({0} > 0.1)"),
    _Extra("torch.zeros(B, dtype=torch.float64)", "k[:, None].to(D) + h", "k + {0}.mean(1)"),
    _Extra("tensor(B + 1, B, H)", "k[-1]", "torch.cat([{0}[None], k[:-1]])", 1),
    _Extra("torch.tensor(0)", "h / (k + 1)", "k + 1", None),
    _Extra("tensor(H)", "h * k", "k * v.sigmoid()", None),
]
# Further inputs, and the value that the step reads from each.
_INPUTS = [
    ("torch.randint(H, (T, B))", "w[u]"),
    ("tensor(T)", "x * u"),
    ("1.7e9 + torch.arange(T, dtype=torch.float64)", "x + (u - 1.7e9).to(D)"),
    ("tensor(B, T, H).transpose(0, 1)", "u"),
    ("x0", "u"),
]
_OUTPUTS = [
    ("{0}", (0,)),
    ("{0}", (0,)),
    ("None", ()),
    ("({0}, {1})", (0, 0)),
    ("dict(total={0}.sum(1), count=({1} > 0.1).sum(1))", (0, 0)),
    ("{0}.T", (1,)),
    ("torch.stack([{0}, {1}])", (1,)),
    ("[{0}.float(), None]", (0,)),
]
_STARTS = ["tensor(B, H)", "tensor(B, H)", "torch.zeros(B, H, dtype=D)", "tensor(H).expand(B, H)", "rows"]


def write(seed, piece=None):
    """With a `piece`, the step is made of that alone, and is called three times."""
    return _Writer(seed, piece).program()


class _Writer:
    def __init__(self, seed, piece):
        self._seed, self._random, self._only = seed, random.Random(seed), piece
        self._setup, self._body, self._values = [], [], ["x", "h"]
        self._is_padded, self._has_resets = self._chance(0.2) and not piece, self._chance(0.15)
        self._changes = [self._random.choice(COMMON)] if self._chance(0.3) and not piece else []

    def program(self):
        pick = self._random.choice
        sizes = [pick([1, 2, 2, 3, 3, 4]) for _ in "TBH"]
        dtype = "float32" if self._chance(0.2) else "float64"
        self._setup += [
            f"T, B, H, D = {str(sizes)[1:-1]}, torch.{dtype}",
            "tensor = functools.partial(leaf, D)",
        ]
        self._setup += ["w, v, rows = tensor(H, H), tensor(H), tensor(B, H)", f"h0 = {pick(_STARTS)}"]
        self._setup.append("x0 = tensor(T, B, H)" + pick(["", "", "", ".relu()", " * 1"]))
        extra = self._carries()
        self._inputs()
        for number in range(1 if self._only else pick([1, 2, 2, 3, 3, 4])):
            self._piece(number)
        output_axes = self._results(extra)
        self._options()
        names = [f"change{number}" for number in range(len(self._changes))]
        self._setup += [
            f"def {name}(call):\n{_indented([text])}" for name, text in zip(names, self._changes, strict=True)
        ]
        self._setup.append(f"changes = [{', '.join(names)}]")
        source = "\n".join([*self._setup, "def step(carry, inputs):", _indented(self._body)])
        if self._chance(0.5):
            source = "def scope():\n" + _indented([source, "while True:", "    yield locals()"])
        source = re.sub(r"\bouter\b", "nonlocal" if source.startswith("def") else "global", source)
        (mode,) = self._random.choices(list(MODES), MODES.values())
        carry_axes = (0,) if extra is None else (0, extra.axis)
        calls = 3 if self._only else pick([2, 2, 3]) if self._changes else 1
        return Program(self._seed, _IMPORTS + source, carry_axes, output_axes, mode, calls, max(calls - 1, 1))

    def _chance(self, probability):
        return self._random.random() < probability

    def _value(self):
        return self._random.choice(self._values)

    def _read(self, expression):
        self._values.append(f"t{len(self._values)}")
        self._body.append(f"{self._values[-1]} = {expression}")

    def _carries(self):
        if self._chance(0.4):
            self._setup.append("init = h0")
            self._body.append("h = carry")
            return None
        needs_rows = self._is_padded or self._has_resets
        extra = self._random.choice([each for each in _EXTRAS if each.axis is not None or not needs_rows])
        start = extra.start.replace("START", self._random.choice(_STARTS))
        self._pack, unpack = self._random.choice(
            [("({}, {})", "carry"), ("[{}, {}]", "carry"), ("dict(h={}, k={})", "carry.values()")]
        )
        self._setup.append(f"init = {self._pack.format('h0', start)}")
        self._body.append(f"h, k = {unpack}")
        if extra.read:
            self._read(extra.read)
        return extra

    def _inputs(self):
        if self._chance(0.7):
            self._setup.append("xs = x0")
            self._body.append("x = inputs")
            return
        made, read = self._random.choice(_INPUTS)
        self._setup.append(f"xs = (x0, {made})")
        self._body.append("x, u = inputs")
        self._read(read)

    def _piece(self, number):
        (family,) = self._random.choices(*zip(*FAMILIES, (CHANGING, 12), strict=True))
        piece = self._random.choice([each for each in family if not (each.sees_all_rows and self._is_padded)])
        piece = self._only or piece
        if piece.change:
            self._changes.append(piece.change.replace("@@", str(number)))
        body, setup = [re.sub(r"\bk\b(?!')", "local", text) for text in piece[:2]]
        self._setup.append(setup.replace("@@", str(number)))
        self._body.append(
            f"a, b = {self._values[-1] if self._chance(0.6) else self._value()}, {self._value()}"
        )
        if self._chance(0.4):
            self._body.append(body.replace("@@", str(number)))
            self._read("r")
            return
        definition, call = self._random.choice(ROUTES)
        definition = re.sub(r"( +)BODY", lambda at: textwrap.indent(f"{body}\nreturn r", at[1]), definition)
        self._setup.append(definition.replace("@@", str(number)))
        self._read(call.replace("@@", str(number)))

    def _results(self, extra):
        last = self._values[-1]
        carry = self._random.choice([last, last, f"{last}.tanh()", f"(h + {last}) / 2", self._value()])
        carry = f"(h + {last}) / 2" if self._only else carry
        if extra is not None:
            carry = self._pack.format(carry, extra.update.format(self._value()))
        y, axes = self._random.choice(_OUTPUTS)
        self._body.append(
            f"return {carry}, {y.format(self._random.choice([last, self._value()]), self._value())}"
        )
        return axes

    def _options(self):
        options = ["reverse=True"] * self._chance(0.25)
        options += ["lengths=torch.randint(int(B == 1), T + 1, (B,))"] * self._is_padded
        if self._has_resets:
            options += ["reset=torch.rand(T, B) < 0.4"] + ["reset_state=init"] * self._chance(0.5)
        self._setup.append(f"options = dict({', '.join(options)})")


def _indented(lines):
    return textwrap.indent("\n".join(lines), "    ")
