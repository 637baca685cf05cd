"""Writes the program that uses a random loop: a few rounds of changing things, calling, and looking."""

import re

from support.programs.loops.writing import Dice, LoopWriter, indented, mentions

_IMPORTS = """import copy, dataclasses, math, pickle, random
from collections import deque
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from support.programs.loops.tools import *
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop"""
_MAIN = """if __name__ == "__main__":
    from support.programs.loops.comparison import verdict_on

    print(verdict_on(__file__, {backend!r}))
"""
_ENTRIES = [
    *["model = fuse(Model())\ncall = lambda x, h: model(x, h)"] * 4,
    "model = Model()\ncall = lambda x, h: fuse(model.forward)(x, h)",
    "model, forward = Model(), fuse(Model.forward)\ncall = lambda x, h: forward(model, x, h)",
    "model = Model()\ncall = fuse(lambda x, h: model(x, h))",
]
_OPTIMIZERS = [
    "torch.optim.SGD(model.parameters(), 0.003, momentum=0.5, weight_decay=1)",
    "torch.optim.AdamW(model.parameters(), 0.05, eps=1e-3)",  # A smaller eps would magnify rounding.
]
# What may change between two calls, if the loop mentions the key. `@n` is a new number.
_CHANGES = {
    "SCALE": ["globals()['SCALE'] = @n", "globals()['SCALE'] = 1", "globals()['SCALE'] = torch.tensor(@n)"],
    "squash": ["globals()['squash'] = torch.sin", "squash.__defaults__ = (@n,)"],
    "Spike": ["Spike.backward = staticmethod(lambda ctx, grad: @n * grad)"],
    "self.w": [
        "model.w = nn.Parameter(torch.randn(3, 3) / 2)",
        "model.w.data = torch.randn(3, 3).T / 2",
        "model.w.requires_grad_(not model.w.requires_grad)",
    ],
    "self.cell": [
        "model.cell = nn.GRUCell(3, 3)",
        "model.cell.nonlinearity = 'relu'",
        "model.cell.weight_hh = model.cell.weight_ih",
        "model.cell.register_forward_hook(lambda module, args, result: result * @n)",
        "model.cell.register_forward_hook(lambda module, args, result: run.see('hooked', result))",
    ],
    "self.probe": ["model.probe.bias = None"],
    "self.norm": ["model.train(not model.training)", "model.norm.momentum = None"],
    "self.biases": [
        "model.biases[5] = nn.Parameter(torch.randn(3))",
        "model.biases[4].requires_grad_(False)",
    ],
    "self.mean": ["model.mean = torch.randn(3)", "model.mean.add_(@n)"],
    "self.gain": ["model.gain = @n", "model.gain = 0", "del model.gain\nModel.gain = @n"],
    "self.lag": ["model.lag = 1", "model.lag = 3"],
    "self.flag": ["model.flag = not model.flag"],
    "self.training": ["model.train(not model.training)"],
    "self.options": ["model.options['rate'] = @n", "model.options = {'rate': @n}"],
    "self.act": ["model.act = torch.sin", "model.act = lambda v: v.cos() * @n"],
    "extra": ["model.extra = @n", "Model.extra = @n"],
}
_COPIES = ["copy.deepcopy(model)", "pickle.loads(pickle.dumps(model))", "copy.copy(model)"]
_LOOKS = [
    "run.see('objects that are the same', identities([result, x, h, state_of(model)]))",
    "run.see('tensors that share memory', sharing([result, x, h, state_of(model)]))",
    "run.see('needs a gradient, and is a leaf', [(v.requires_grad, v.is_leaf) for v in tensors(result)])",
    "run.see('is in the usual order', [torch.empty_like(v).is_contiguous() for v in tensors(result)])",
]
# A checkpoint runs these loops twice with other results, or not, as what they save may decide.
_REMEMBERS = re.compile(r"self\.(memory|norm|calls)|random\.random")


class _CallerWriter:
    def __init__(self, dice, loop):
        self._pick, self._rarely, self._dice, self._loop = dice.pick, dice.rarely, dice, loop
        self._optimizer = f"optimizer = {self._pick(*_OPTIMIZERS)}"
        self._changes = [each for name, all_ in _CHANGES.items() if mentions(loop, name) for each in all_]
        self._can_rerun = _REMEMBERS.search(loop) is None

    def _some(self, of="result"):
        return f"some({of}, {', '.join(str(self._dice.randrange(40)) for _ in range(self._pick(1, 1, 2)))})"

    def _loss(self):
        return f"loss_of({self._pick('result', self._some())})"

    def _sizes(self):
        return f"T, B = {self._dice.randint(8, 16)}, {self._pick(1, 2, 2, 3)}"

    def _change(self):
        if self._rarely(0.25):
            yield self._pick(self._sizes(), *[f"T = {self._dice.randint(8, 16)}"] * 3)
        if self._changes and self._rarely(0.6):
            yield self._pick(*self._changes).replace("@n", str(self._dice.randint(11, 99) / 100))
        if self._rarely(0.12):
            yield f"model = {self._pick(*_COPIES)}\n{self._optimizer}"

    def _inputs(self):
        yield f"x0, h0 = run.data(T, B, 3{', needs_grad=False' * self._rarely(0.1)}), run.data(B, 3)"
        if self._rarely(0.04):
            yield f"x0.data[{self._pick(-1, -1, -2, 6)}] = math.nan"
        other = self._pick("x0 * 1, h0.detach()", "x0 * 1, x0[0]", "x0.mT.contiguous().mT, h0", "x0, h0")
        yield f"x, h = {other if self._rarely(0.2) else 'x0 * 1, h0 * 1'}"

    def _edit(self):
        edits = [f"halve_all({self._some()})"] * 3 + ["halve_all([x])", "halve_all([h])"]
        if mentions(self._loop, "self.mean"):
            edits += ["model.mean.add_(1)", "model.mean.data.add_(1)"]
        yield self._pick(*edits)
        yield "run.see('after a change in place', [result, x, h, state_of(model)])"

    def _backward(self, is_reentrant):
        visible = self._pick("result", "result", "[result, x, h, state_of(model)]")
        at = self._pick(self._some(visible), f"needing({visible})")
        ways = [
            *[f"backward({self._loss()})"] * 4,
            f"kept = {at}\nfor v in kept:\n    v.retain_grad()\nbackward({self._loss()})\n"
            "run.see('retained gradients', [v.grad for v in kept])",
            f"seen = hook_all({at}, scale={self._pick(1, 2)})\nbackward({self._loss()})\n"
            "run.see('what hooks saw', seen)",
            f"backward({self._loss()}, retain_graph=True)\nbackward({self._loss()})",
            f"for v in {self._pick('needing(result)[:3]', 'needing(result)[::-1][:3]', self._some())}:\n"
            "    backward(loss_of(v))",
        ]
        if not is_reentrant:  # That allows only `backward`.
            ways += [
                f"run.see('gradients at visible tensors', gradients({self._loss()}, {at}))",
                f"first = gradients({self._loss()}, [x0, h0, model.w], create_graph=True)\n"
                "run.see('first of two orders', first)\nbackward(loss_of(first))",
            ]
        yield self._pick(*ways)
        leaves = "[x0, h0, *model.parameters(), *[v for v in tensors(result) if v.is_leaf]]"
        yield f"run.see('gradients at leaves', [v.grad for v in {leaves}])"
        yield "optimizer.step()"

    def _round(self, is_first):
        yield from () if is_first else self._change()
        yield "model.zero_grad()"
        yield from self._inputs()
        way = self._pick(*["plain"] * 14, "no_grad", "no_grad", "twice", "checkpoint", "reentrant")
        if way == "no_grad":
            yield f"with torch.{self._pick('no_grad', 'no_grad', 'inference_mode')}():"
            yield "    result = call(x, h)"
        elif way == "twice":
            yield "result = [call(x, h), call(x.flip(0), h)]"
        elif way == "checkpoint" and self._can_rerun:
            # Where a rerun stops early, the attributes that it leaves depend on what each op saves.
            stops = re.search(r"self\.(state|extra)\d|register_buffer\('state", self._loop) is None
            yield f"with set_checkpoint_early_stop({stops}):"
            yield "    result = checkpoint(call, x, h, use_reentrant=False)"
        elif way == "reentrant" and self._can_rerun:
            yield "flat = lambda *args: without_parameters(call(*args))"
            yield "result = checkpoint(flat, x, h, use_reentrant=True)"
        else:
            way = "plain"
            yield "result = call(x, h)"
        yield "run.see('result', result)"
        yield from [look for look in _LOOKS if self._rarely(0.15)]
        is_edited = self._rarely(0.2)
        is_edited_early = is_edited and way in ("plain", "twice") and self._rarely(0.6)
        yield from self._edit() if is_edited_early else ()
        yield from self._backward(way == "reentrant") if way != "no_grad" else ()
        yield from self._edit() if is_edited and not is_edited_early else ()

    def _program(self, rounds, *first):
        lines = [self._pick(*_ENTRIES), self._sizes(), *first]
        for body in rounds:
            lines += [f"with run.round():\n{indented(*body)}", "run.see('model', state_of(model))"]
        return f"def program(fuse, run):\n{indented(*lines)}"

    def source(self):
        rounds = [list(self._round(not n)) for n in range(self._pick(1, 2, 2, 2, 3))]
        look = "run.see('has its class', type(model) is Model)" * self._rarely(0.01)
        return self._program(rounds, self._optimizer, look)

    def simple_source(self):
        body = [
            "x, h = run.data(T, B, 3), run.data(B, 3)",
            "result, leaves = call(x, h), [x, h, *model.parameters()]",
            "run.see('result', result)",
            "first = gradients(loss_of(result), leaves, create_graph=True, materialize_grads=True)",
            "run.see('first order', first)",
            "run.see('second order', gradients(loss_of(first), leaves, materialize_grads=True))",
        ]
        return self._program([body])


def write(seed, backend="eager", is_simple=False):
    """A file that runs the comparison. A simple caller makes one call, and takes two orders of derivative."""
    dice = Dice(seed)
    loop = LoopWriter(dice).source()
    writer = _CallerWriter(dice, loop)
    caller = writer.simple_source() if is_simple else writer.source()
    return "\n\n\n".join([f"{_IMPORTS}\n\nSEED = {seed}", loop, caller, _MAIN.format(backend=backend)])
