"""Scans written directly in the IR, each beside the same step in plain PyTorch, and a way to compare them."""

from dataclasses import dataclass

import torch

import anyorder
from anyorder._backends.kernel import TORCH_DTYPES
from anyorder._bridge.launch import launch
from anyorder._ir.graph import Graph
from anyorder._ir.ops import DType, Op
from anyorder._ir.scan import Role

WEIGHT, ROW, CARRY, SEQUENCE = Role.INVARIANT, Role.ROW, Role.CARRY, Role.SEQUENCE
KINDS = {dtype: kind for kind, dtype in TORCH_DTYPES.items()}
KINDS |= dict.fromkeys((torch.float16, torch.bfloat16), DType.FLOAT32)


@dataclass
class Body:
    """`build` and `step` take one value for each input, and give one for each of `results`.

    An input is a role and a shape, and then a dtype unless it is the float that the scan is built for.
    """

    inputs: list
    results: list
    build: object
    step: object

    def scan(self, reverse=False, masked=False, dtype=torch.float64):
        """`dtype` is PyTorch's or the IR's."""
        graph, kind = Graph(), KINDS.get(dtype, dtype)
        values = self.build(*[graph.input(*(*port, kind)[:3]) for port in self.inputs])
        live = graph.input(SEQUENCE, (), DType.BOOL) if masked else None
        return graph.finish(list(zip(self.results, values, strict=True)), reverse=reverse, live=live)

    def operands(self, steps, batch, dtype=torch.float64):
        """The same numbers for every dtype. Integers are from 0 to 4."""
        generator = torch.Generator().manual_seed(0)
        tensors = []
        for role, shape, *own in self.inputs:
            scale = max(shape, default=1) ** -0.5 if role is WEIGHT else 0.7
            size = role.leading_axes(steps, batch) + shape
            x = scale * torch.randn(size, generator=generator, dtype=torch.float64)
            if own == [DType.INT64]:
                x = torch.randint(5, size, generator=generator)
            tensors.append(x > 0 if own == [DType.BOOL] else x.to(TORCH_DTYPES[own[0]] if own else dtype))
        return tensors

    def fused(self, operands, steps, batch, reverse=False, live=None):
        floats = [x for x, port in zip(operands, self.inputs, strict=True) if len(port) == 2]
        dtype = next((x.dtype for x in floats if x is not None), torch.float64)
        mask = [] if live is None else [live]
        return launch(self.scan(reverse, live is not None, dtype), [*operands, *mask], steps, batch)

    def loop(self, operands, steps, batch, reverse=False, live=None):
        """One row and one step at a time."""
        roles = [port[0] for port in self.inputs]
        rows = []
        for row in range(batch):
            args = [
                x if role is WEIGHT else x[row] if role is not SEQUENCE else None
                for role, x in zip(roles, operands, strict=True)
            ]
            history = [None] * steps
            for t in reversed(range(steps)) if reverse else range(steps):
                if live is None or live[t, row]:
                    args = [
                        x[t, row] if role is SEQUENCE else arg
                        for role, x, arg in zip(roles, operands, args, strict=True)
                    ]
                    history[t] = self.step(*args)
                    carried = iter(
                        v for role, v in zip(self.results, history[t], strict=True) if role is CARRY
                    )
                    args = [
                        next(carried) if role is CARRY else arg for role, arg in zip(roles, args, strict=True)
                    ]
            rows.append((history, [arg for role, arg in zip(roles, args, strict=True) if role is CARRY]))
        finals = iter(zip(*[carries for _, carries in rows], strict=True))
        model = next(values for history, _ in rows for values in history if values is not None)
        results = []
        for k, role in enumerate(self.results):
            zero = torch.zeros_like(model[k])
            every = torch.stack(
                [torch.stack([zero if v is None else v[k] for v in history]) for history, _ in rows], 1
            )
            if role is CARRY:
                results.append(torch.stack(next(finals)))
            else:
                results.append({SEQUENCE: every, ROW: every.sum(0), WEIGHT: every.sum((0, 1))}[role])
        return results


def derivatives(function, operands, order):
    """The results, then the gradients of a nonlinear function of the previous ones, `order` times."""
    operands = [x.detach().requires_grad_(x.is_floating_point()) for x in operands]
    floats = [x for x in operands if x.requires_grad]
    values = list(function(operands))
    found = list(values)
    for _ in range(order):
        values = [value for value in values if value.numel() and value.is_floating_point()]
        loss = sum((value / (1 + value.detach().abs().max()) + 0.3).sin().sum() for value in values)
        values = torch.autograd.grad(loss, floats, create_graph=True, materialize_grads=True)
        found += values
    return found


def assert_matches_loop(body, backend, dtype, steps=4, batch=3, order=2, **options):
    operands = body.operands(steps, batch)
    expected = derivatives(lambda xs: body.loop(xs, steps, batch, **options), operands, order)
    with anyorder.backend(backend):
        report = anyorder.explain(
            derivatives,
            lambda xs: body.fused(xs, steps, batch, **options),
            body.operands(steps, batch, dtype),
            order,
        )
    assert {launch.backend for launch in report.launches} == {backend}
    scan = body.scan(dtype=dtype)
    dtypes = [*scan.result_dtypes, *[port.dtype for port in scan.inputs if port.dtype.is_float] * order]
    tolerance = 1e-4 if any(node.dtype is DType.FLOAT32 for node in scan.nodes) else 1e-10
    for got, want, kind in zip(report.result, expected, dtypes, strict=True):
        assert got.dtype is TORCH_DTYPES[kind]
        assert kind.is_float == want.is_floating_point()
        slack = tolerance * (1 + want.abs().max().item()) if kind.is_float else 0
        torch.testing.assert_close(got.to(want.dtype), want, rtol=0, atol=slack)


def gated(width=19, inputs=5):
    """Sliced gates, two products and two carries."""

    def build(wx, wh, bias, h, c, x):
        gates = x.matmul(wx, True) + h.matmul(wh, True) + bias
        i, f, g, o = (gates.slice(0, k * width, (k + 1) * width) for k in range(4))
        c = f.apply(Op.SIGMOID) * c + i.apply(Op.SIGMOID) * g.apply(Op.TANH)
        h = o.apply(Op.SIGMOID) * c.apply(Op.TANH)
        return h, c, h

    def step(wx, wh, bias, h, c, x):
        i, f, g, o = (wx @ x + wh @ h + bias).chunk(4)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return h, c, h

    weights = [(WEIGHT, (4 * width, inputs)), (WEIGHT, (4 * width, width)), (WEIGHT, (4 * width,))]
    ports = [*weights, (CARRY, (width,)), (CARRY, (width,)), (SEQUENCE, (inputs,))]
    return Body(ports, [CARRY, CARRY, SEQUENCE], build, step)


def normalised(width=19):
    """Reductions, a chain of products through one matrix, a row constant, and both kinds of total."""

    def build(w, gain, context, h, x):
        z = (h + x).matmul(w).apply(Op.TANH).matmul(w, True) * context
        centred = z - z.sum([0]) / width
        h = gain * centred / ((centred * centred).sum([0]) + 0.1).apply(Op.SQRT)
        return h, h.max([0]), h * x, [h.outer(x), w * w]

    def step(w, gain, context, h, x):
        z = w @ ((h + x) @ w).tanh() * context
        centred = z - z.mean()
        h = gain * centred / (centred.square().sum() + 0.1).sqrt()
        return h, h.amax(0, keepdim=True), h * x, h.outer(x) + w * w

    vector = (width,)
    ports = [(WEIGHT, (width, width)), (WEIGHT, ()), (ROW, vector), (CARRY, vector), (SEQUENCE, vector)]
    return Body(ports, [CARRY, SEQUENCE, ROW, WEIGHT], build, step)


def shuffled():
    """Heads, a product over several sub-rows, strided slices, joins and transposes."""

    def build(blocks, shared, h, x):
        mixed = h.reshape((3, 6)).matmul(blocks).matmul(shared, True)
        flat = mixed.transpose((1, 0)).reshape((15,))
        even, odd = flat.slice(0, 0, 15, 2), flat.slice(0, 1, 15, 2)
        h = h.graph.join([even * x.slice(0, 0, 8), odd, h.slice(0, 2, 5)], 0).apply(Op.TANH)
        return h, mixed.sum([0]) * mixed.max([1]), h.graph.join([mixed, mixed * mixed], 1)

    def step(blocks, shared, h, x):
        mixed = torch.einsum("gk,gkn->gn", h.view(3, 6), blocks) @ shared.T
        flat = mixed.T.reshape(15)
        h = torch.cat([flat[::2] * x[:8], flat[1::2], h[2:5]]).tanh()
        return (
            h,
            mixed.sum(0, keepdim=True) * mixed.amax(1, keepdim=True),
            torch.cat([mixed, mixed * mixed], 1),
        )

    ports = [(WEIGHT, (3, 6, 7)), (WEIGHT, (5, 7)), (CARRY, (18,)), (SEQUENCE, (9,))]
    return Body(ports, [CARRY, SEQUENCE, SEQUENCE], build, step)


def addressed(slots=7, width=5):
    """A memory: a sort, a gather and a scatter, recurrences along features, and per-row products."""

    def build(memory, key):
        scores = (memory * key).sum([1]).reshape((slots,)).apply(Op.SIGMOID)
        order = scores.argsort()
        ranked = scores.gather(order)
        weights = (ranked.recur(1 - ranked) + ranked.recur(ranked, True)).scatter(order, slots)
        memory = (memory + 0.3 * weights.reshape((slots, 1)) * key).apply(Op.SIN)
        gram = (memory.reshape((slots, width, 1)) * memory.reshape((slots, 1, width))).sum([0])
        return memory, gram.reshape((width, width))

    def step(memory, key):
        ranked, order = (memory @ key).sigmoid().sort()
        ahead, behind = [1 - ranked[0]], [ranked[-1]]
        for i in range(1, slots):
            ahead.append(ranked[i] * ahead[-1] + 1 - ranked[i])
            behind.insert(0, ranked[-1 - i] * behind[0] + ranked[-1 - i])
        weights = (torch.stack(ahead) + torch.stack(behind))[order.argsort()]
        memory = (memory + 0.3 * weights.outer(key)).sin()
        return memory, memory.T @ memory

    return Body([(CARRY, (slots, width)), (SEQUENCE, (width,))], [CARRY, SEQUENCE], build, step)


def scalar():
    """Every value is one number. One carry only passes another on, and one is never read."""

    def build(rate, scale, h, previous, unread, a):
        return a * h + rate * previous, h, a * scale, h * scale, h * a, h * h

    ports = [(WEIGHT, ()), (ROW, ()), (CARRY, ()), (CARRY, ()), (CARRY, ()), (SEQUENCE, ())]
    return Body(ports, [CARRY, CARRY, CARRY, SEQUENCE, ROW, WEIGHT], build, build)


def stateless(width=19):
    """No carry at all, as in a single call of a cell."""

    def build(w, x):
        return ((x.matmul(w) + x).apply(Op.TANH),)

    return Body([(WEIGHT, (width, width)), (ROW, (width,))], [ROW], build, lambda w, x: ((x @ w + x).tanh(),))


BODIES = [gated, normalised, shuffled, addressed, scalar, stateless]
