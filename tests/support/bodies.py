"""Scans written directly in the IR, each beside the same step in plain PyTorch, and a way to compare them."""

from dataclasses import dataclass

import torch

import anyorder
from anyorder._backends.kernel import TORCH_DTYPES
from anyorder._bridge.launch import launch
from anyorder._ir.graph import Graph
from anyorder._ir.ops import DType, Form, Op
from anyorder._ir.scan import Role
from anyorder._transforms.vjp import gradients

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


def counted(width=19):
    """Integers and booleans as carries, sequences and results, with all their ops."""

    def build(h, count, flag, x, token, mark):
        divisor = mark.where(token + 1, -token - 2)
        count = (count * 3 - token + (x * 4).cast(DType.INT64)).apply(Op.FMOD, 23) ^ (token | 8)
        ratio = (-count).apply(Op.QUOTIENT, divisor) + abs(count - 9).apply(Op.SIGN) + (count & 5)
        ratio = ratio.apply(Op.MAXIMUM, -3).apply(Op.MINIMUM, count.apply(Op.FMOD, divisor) + 4)
        flag = (flag ^ mark) | (~token.cast(DType.BOOL) & (x > 0)) | x.apply(Op.FLOOR).cast(DType.BOOL)
        flag = flag & count.differs(token) & (ratio <= 4) & ~(count.equals(3) & (ratio < 0))
        h = flag.where(h.apply(Op.ATAN), (h + x).apply(Op.ERFC)) + 0.1 * ratio.cast(h.dtype) * x
        h = (h * 3).apply(Op.FMOD, x * x + 0.7) + mark.cast(h.dtype) * 0.2
        ranks = (ratio + flag.cast(DType.INT64)).argsort()
        total = count.recur(token).apply(Op.FMOD, 7).scatter(token, 5).sum([0]) + ratio.max([0])
        return h, count, flag, h.gather(ranks), total, flag.gather(ranks)

    def step(h, count, flag, x, token, mark):
        divisor = torch.where(mark, token + 1, -token - 2)
        count = (count * 3 - token + (x * 4).long()).fmod(23) ^ (token | 8)
        ratio = (-count).div(divisor, rounding_mode="trunc") + (count - 9).abs().sign() + (count & 5)
        ratio = ratio.clamp(min=-3).minimum(count.fmod(divisor) + 4)
        flag = (flag ^ mark) | (~token.bool() & (x > 0)) | x.floor().bool()
        flag = flag & (count != token) & (ratio <= 4) & ~((count == 3) & (ratio < 0))
        h = torch.where(flag, h.atan(), (h + x).erfc()) + 0.1 * ratio.to(h.dtype) * x
        h = (h * 3).fmod(x * x + 0.7) + mark.to(h.dtype) * 0.2
        ranks = (ratio + flag).argsort(stable=True)
        running = [token[0]]
        for i in range(1, width):
            running.append(count[i] * running[-1] + token[i])
        total = torch.stack(running).fmod(7).sum(0, keepdim=True) + ratio.max()
        return h, count, flag, h[ranks], total, flag[ranks]

    kinds = [(), (DType.INT64,), (DType.BOOL,)]
    ports = [(role, (width,), *kind) for role in (CARRY, SEQUENCE) for kind in kinds]
    return Body(ports, [CARRY] * 3 + [SEQUENCE] * 3, build, step)


def two_precisions(width=19):
    """Products, carries and totals in both floats, and each dtype cast to each."""
    single, double = DType.FLOAT32, DType.FLOAT64

    def build(narrow, wide, h, total, x):
        h = (h.matmul(narrow) + (x + total).cast(single)).apply(Op.TANH)
        total = (total.matmul(wide, True) * 0.5 + h.cast(double) * x).apply(Op.SIN)
        sources = [h * 3, total * 3, (x * 3).cast(DType.INT64), x > 0]
        casts = [h.graph.join([source.cast(kind) for source in sources], 0) for kind in DType]
        return h, total, h * h, total * total, *casts

    def step(narrow, wide, h, total, x):
        h = (h @ narrow + (x + total).float()).tanh()
        total = (wide @ total * 0.5 + h.double() * x).sin()
        sources = [h * 3, total * 3, (x * 3).long(), x > 0]
        casts = [torch.cat([source.to(TORCH_DTYPES[kind]) for source in sources]) for kind in DType]
        return h, total, h * h, total * total, *casts

    ports = [
        (role, (width,) * rank, kind) for role, rank in ((WEIGHT, 2), (CARRY, 1)) for kind in (single, double)
    ]
    results = [CARRY, CARRY, WEIGHT, ROW, *[SEQUENCE] * len(DType)]
    return Body([*ports, (SEQUENCE, (width,), double)], results, build, step)


def looked_up(width=19):
    """Rows of tables, by tokens that are given and by one that is fed back, and a total of rows."""

    def build(table, successors, h, last, tokens):
        last = successors.take(last).gather(h.slice(0, 0, 3).argsort().slice(0, 2, 3)).reshape(())
        h = (h * table.take(last) + table.take(tokens).sum([0]).reshape((width,))).apply(Op.TANH)
        return h, last, h, [(h * h).put(last, 5), table.take(tokens).apply(Op.SIN).put(4 - tokens, 5)]

    def step(table, successors, h, last, tokens):
        last = successors[last, h[:3].argmax()]
        h = (h * table[last] + table[tokens].sum(0)).tanh()
        total = torch.zeros_like(table).index_add(0, last[None], (h * h)[None])
        return h, last, h, total.index_add(0, 4 - tokens, table[tokens].sin())

    tables = [(WEIGHT, (5, width)), (WEIGHT, (5, 3), DType.INT64)]
    ports = [*tables, (CARRY, (width,)), (CARRY, (), DType.INT64), (SEQUENCE, (3,), DType.INT64)]
    return Body(ports, [CARRY, CARRY, SEQUENCE, WEIGHT], build, step)


def attending(heads=2, keys=5, values=19):
    """Products of matrices that belong to a row: a delta rule for each head."""

    def build(context, memory, key, value):
        error = (value - key @ memory) * 0.3
        memory = memory * 0.9 + key.mT @ error
        return memory, (context @ memory.mT).apply(Op.TANH)

    def step(context, memory, key, value):
        memory = memory * 0.9 + key.mT @ ((value - key @ memory) * 0.3)
        return memory, (context @ memory.mT).tanh()

    given = [(SEQUENCE, (heads, 3, keys)), (SEQUENCE, (heads, 3, values))]
    ports = [(ROW, (heads, 1, values)), (CARRY, (heads, keys, values)), *given]
    return Body(ports, [CARRY, SEQUENCE], build, step)


def solving(size=4):
    """Solves of each form, Cholesky and determinants, on two matrices at once."""
    shape = (2, size, size)

    def build(state, x, target):
        ones = x.graph.const(1, (size,), x.dtype)
        count = ones.recur(ones)
        rows = count.reshape((size, 1))
        # Its large elements are off the diagonal, so it needs pivoting.
        general = (rows + count).equals(size + 1).cast(x.dtype) * x.slice(1, 0, 1).apply(Op.SIGN) * 3
        general = general + (state + x).apply(Op.TANH) * 0.5
        factor = x.graph.add(Op.CHOLESKY, [state @ state.mT + rows.equals(count).cast(x.dtype)])
        solved = factor.mT.solve(factor.solve(general.solve(target), Form.LOWER), Form.UPPER)
        determinant = [x.graph.add(op, [general]) for op in (Op.LOGDET, Op.DETSIGN)]
        return (solved @ target.mT + factor).apply(Op.SIN), solved, determinant[0] * determinant[1]

    def step(state, x, target):
        eye = torch.eye(size, dtype=x.dtype)
        general = eye.flip(0) * x[:, :1].sign() * 3 + (state + x).tanh() * 0.5
        factor = torch.linalg.cholesky(state @ state.mT + eye)
        solved = (state @ state.mT + eye).inverse() @ general.inverse() @ target
        # PyTorch's own determinant has a wrong second derivative in forward mode.
        size_of_det = torch.linalg.cholesky(general @ general.mT).diagonal(0, 1, 2).log().sum(1)
        signed = size_of_det * general.detach().det().sign()
        return (solved @ target.mT + factor).sin(), solved, signed[:, None, None]

    ports = [(CARRY, shape), (SEQUENCE, shape), (SEQUENCE, (2, size, 3))]
    return Body(ports, [CARRY, SEQUENCE, SEQUENCE], build, step)


def descending(width=19):
    """A gradient taken inside the step, by a value that equals another which is held fixed."""

    def build(w, h, x):
        own = h.graph.add(Op.ALIAS, [h], (0,))
        energy = ((own.matmul(w) + x).apply(Op.TANH) * h * own.slice(0, 1, 2)).sum([0])
        (slope,) = gradients([(energy, energy.full(1))], [own])
        return h - 0.1 * slope, energy

    def step(w, h, x):
        slope, energy = torch.func.grad_and_value(lambda own: ((own @ w + x).tanh() * h * own[1]).sum())(h)
        return h - 0.1 * slope, energy[None]

    ports = [(WEIGHT, (width, width)), (CARRY, (width,)), (SEQUENCE, (width,))]
    return Body(ports, [CARRY, SEQUENCE], build, step)


def spiking(width=19):
    """A step function with its own backward, which reads the result and is not linear. No forward mode."""

    class Spike(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(v, x):
            return (v > x).to(v.dtype)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(output, *inputs)

        @staticmethod
        def backward(ctx, g):
            spike, v, x = ctx.saved_tensors
            return g / (1 + (v - x) * (v - x)), g.sin() * (spike - 2)

    def build(w, v, x):
        inner = Graph()
        g, spike, a, b = (inner.input(ROW, v.shape, v.dtype) for _ in range(4))
        backward = inner.finish([(ROW, g / (1 + (a - b) * (a - b))), (ROW, g.apply(Op.SIN) * (spike - 2))])
        spike = v.graph.add(Op.CUSTOM, [(v > x).cast(v.dtype), v, x], (backward, 2))
        return v * 0.8 + spike.matmul(w) + x, spike

    def step(w, v, x):
        spike = Spike.apply(v, x)
        return v * 0.8 + spike @ w + x, spike

    ports = [(WEIGHT, (width, width)), (CARRY, (width,)), (SEQUENCE, (width,))]
    return Body(ports, [CARRY, SEQUENCE], build, step)


BODIES = [gated, normalised, shuffled, addressed, scalar, stateless]
BODIES += [counted, two_precisions, looked_up, attending, solving, descending]
# `BODIES` have both modes.
ALL_BODIES = [*BODIES, spiking]
