"""A whole scan: the work around its loop for all steps at once, and the loop as ONNX's Loop."""

from collections.abc import Sequence

import onnx_ir as ir

from anyorder._backends.onnx.builder import ONNX_DTYPES, Array, Builder, Size
from anyorder._backends.onnx.elementwise import FORMULAS
from anyorder._backends.onnx.structural import LEADING, RULES
from anyorder._ir.ops import Op
from anyorder._ir.scan import Role, Scan
from anyorder._ir.signatures import INVARIANT_ARGUMENT, TERMS
from anyorder._transforms.schedule import Phase, Schedule, schedule

Values = dict[int, Array]

PRINTED = {Op.INPUT, Op.CONST, Op.CAST, Op.BROADCAST, *FORMULAS, *RULES}


def check_printable(scan: Scan) -> None:
    if missing := sorted({node.op.value for node in schedule(scan).scan.nodes if node.op not in PRINTED}):
        raise NotImplementedError(
            f"anyorder has no ONNX form for {', '.join(missing)}, which this scan uses. Use torch.export."
        )


def print_scan(
    scan: Scan, operands: Sequence[ir.Value | None], extent: Sequence[int | ir.Value], prefix: str
) -> tuple[list[ir.Node], list[ir.Value]]:
    """The nodes, and the scan's results among them. `extent` is steps, batch and perhaps groups."""
    builder, plan = Builder(prefix), schedule(scan)
    steps, batch, *groups = map(builder.size, extent)
    arrays: list[Array | None] = []
    for (role, shape, dtype), operand in zip(scan.inputs, operands, strict=True):
        sizes = (*groups, *role.leading_axes(steps, batch), *shape)
        if operand is None:
            arrays.append(None)
        elif operand.dtype == ONNX_DTYPES[dtype]:
            arrays.append(Array(builder, operand, dtype, sizes))
        else:  # It is stored in half precision.
            arrays.append(builder.add("Cast", [operand], dtype, sizes, to=int(ONNX_DTYPES[dtype])))

    def one_group(group: Array, _: list[Array]) -> tuple[list[Array], list[Array]]:
        own = [None if x is None else x.take(group, 0) for x in arrays]
        return [], _Printer(builder, plan, own, steps, batch).results()

    if groups:
        _, results = builder.loop(groups[0], [], one_group)
    else:
        results = _Printer(builder, plan, arrays, steps, batch).results()
    # The exporter renames each result, so none may be an operand or another result.
    return builder.nodes, [result.apply("Identity").value for result in results]


class _Printer:
    """Operators broadcast, so any axis of a value may have size 1 until an op needs it in full."""

    def __init__(
        self, builder: Builder, plan: Schedule, operands: Sequence[Array | None], steps: Size, batch: Size
    ) -> None:
        self.builder, self.scan, self.phases = builder, plan.scan, plan.phases
        self.operands, self.steps, self.batch = operands, steps, batch
        self.tables = self._tables()

    def results(self) -> list[Array]:
        values = self._leaves()
        self._run(Phase.BEFORE, values)
        finals = self._loop(values) if self.scan.carries else {}
        self._run(Phase.AFTER, values)
        return [
            (finals[position] if position in finals else self._result(position, values)).reshape(shape)
            for position, shape in enumerate(self.scan.result_shapes(self.steps, self.batch))
        ]

    def _tables(self) -> Values:
        """The weight that each product or lookup reads, laid out before the loop."""
        tables = {}
        for index, node in enumerate(self.scan.nodes):
            if node.op in INVARIANT_ARGUMENT:
                table = self.operands[node.args[INVARIANT_ARGUMENT[node.op]]]
                assert table is not None
                tables[index] = table.move_axis(-1, -2) if node.attrs == (1,) else table
        return tables

    def _leaves(self) -> Values:
        values = {}
        for index, node in enumerate(self.scan.nodes):
            operand = self.operands[index] if node.op is Op.INPUT else None
            rank = LEADING + len(node.shape)
            if operand is not None:
                values[index] = operand.reshape((1,) * (rank - len(operand.shape)) + operand.shape)
            elif not node.args:
                values[index] = self.builder.number(
                    node.number if node.op is Op.CONST else 0, node.dtype, rank
                )
        return values

    def _work(self, phase: Phase) -> list[int]:
        return [at for at, node in enumerate(self.scan.nodes) if node.args and self.phases[at] is phase]

    def _read_in(self, phase: Phase) -> set[int]:
        return {arg for index in self._work(phase) for arg in self.scan.nodes[index].args}

    def _run(self, phase: Phase, values: Values) -> None:
        for index in self._work(phase):
            node = self.scan.nodes[index]
            args = [values[arg] for arg in node.args]
            if node.op in FORMULAS:
                values[index] = FORMULAS[node.op](*args)
            elif node.op in (Op.CAST, Op.BROADCAST):
                values[index] = args[0].cast(node.dtype)
            else:
                leading = (self.steps, self.batch) if node.op in TERMS else None
                args = [self._in_full(values, arg, leading) for arg in node.args]
                if index in self.tables:
                    args[INVARIANT_ARGUMENT[node.op]] = self.tables[index]
                values[index] = RULES[node.op](node, *args)

    def _in_full(self, values: Values, index: int, leading: tuple[Size, Size] | None) -> Array:
        x = values[index]
        return x.expand((leading or x.shape[:LEADING]) + self.scan.nodes[index].shape)

    def _loop(self, values: Values) -> Values:
        """Adds all the steps of what is read later to `values`. Gives the last carries, by result."""
        scan = self.scan
        returned = {term for role, terms in scan.results if role is not Role.CARRY for term in terms}
        kept = sorted(at for at in returned | self._read_in(Phase.AFTER) if self.phases[at] is Phase.LOOP)
        read = self._read_in(Phase.LOOP) | set(map(scan.next_value, scan.carries))
        fed = sorted(at for at in read if self.phases[at] is Phase.BEFORE)

        def step(position: Array, carries: list[Array]) -> tuple[list[Array], list[Array]]:
            time = position.reshape((1,))
            now = {at: values[at] if values[at].shape[0] == 1 else values[at].take(time, 0) for at in fed}
            now |= zip(scan.carries, carries, strict=True)
            self._run(Phase.LOOP, now)
            return [now[scan.next_value(carry)] for carry in scan.carries], [now[at] for at in kept]

        initial = [self._in_full(values, carry, (1, self.batch)) for carry in scan.carries]
        finals, stacks = self.builder.loop(self.steps, initial, step, scan.reverse)
        for index, stack in zip(kept, stacks, strict=True):
            values[index] = stack.reshape((self.steps, *stack.shape[2:]))
        return dict(zip(scan.carries.values(), finals, strict=True))

    def _result(self, position: int, values: Values) -> Array:
        role, terms = self.scan.results[position]

        def part(term: int) -> Array:
            if self.scan.nodes[term].op in TERMS:
                return values[term]
            x = self._in_full(values, term, (self.steps, self.batch))
            return x if role is Role.SEQUENCE else x.sum([0] if role is Role.ROW else [0, 1])

        first, *others = map(part, terms)
        return sum(others, first)
