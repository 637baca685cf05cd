"""Random cells against the plain loop. `make fuzz` runs thousands more."""

from collections import Counter

import hypothesis
import pytest
import torch
from support.fuzzing.cases import cases
from support.fuzzing.cells import Operand, Writer
from support.fuzzing.comparison import AGREED, FUSED_NAMES, compare
from support.fuzzing.expressions import FAMILIES
from support.fuzzing.search import for_each
from support.lowered import giving_no_ops, programs_run, unreached

import anyorder
from anyorder._backends.cpu import arithmetic, loops
from anyorder._ir.ops import Op
from anyorder._transforms import rules

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:There is a performance drop")


def verdicts(backend, count, **options):
    """A fault raises. Hypothesis often varies only what surrounds a cell, and those cases are passed over."""
    found = {}

    def visit(case):
        hypothesis.assume(case.cell not in found)
        found[case.cell] = compare(case, backend)

    for_each(cases(backend, **options), visit, count, seed=0)
    return Counter(found.values())


@pytest.mark.parametrize(("order", "count"), [(1, 20), (2, 10), (3, 5)])
def test_cpu_kernels_match_the_loop(order, count):
    assert verdicts("cpu", count, orders=(order,))[AGREED] >= 0.8 * count


def test_triton_kernels_match_the_loop():
    pytest.importorskip("triton")
    assert verdicts("triton", 10)[AGREED] >= 6


@pytest.mark.parametrize("table", [rules.REVERSE, rules.FORWARD], ids=["reverse", "forward"])
def test_a_wrong_rule_is_noticed(table, monkeypatch):
    monkeypatch.setitem(table, Op.TANH, {0: lambda g, out, x: g * (1 - 0.999 * out * out)})
    with pytest.raises(AssertionError, match="from the plain loop"):
        verdicts("cpu", 100, orders=(1,))


def test_a_wrong_edge_mask_is_noticed(monkeypatch):
    def one_lane_short(function, count, lanes, right=arithmetic.first_lanes):
        return right(function, count - 1, lanes)

    for module in (arithmetic, loops):
        monkeypatch.setattr(module, "first_lanes", one_lane_short)
    with pytest.raises(AssertionError, match="from the plain loop"):
        verdicts("cpu", 100, orders=(0,))


def test_cells_are_drawn_from_every_rule_and_every_op_of_the_ir():
    with unreached() as (unused, _), programs_run() as programs, anyorder.backend("eager"):
        for template in [template for family in FAMILIES.values() for template in family.templates]:
            writer = Writer(lambda options: options[0])
            result = writer.assign(template.format_map(Operand(writer, writer.declare("x", (3, 4)))))
            names = dict(FUSED_NAMES)
            for kind, leading in (("w", ()), ("r", (2,))):
                shapes = enumerate(writer.declared[kind])
                names |= {f"{kind}{i}": torch.ones(leading + shape) for i, shape in shapes}
            exec("\n    ".join(["def step(carry, x0):", *writer.lines, f"return carry, {result}"]), names)
            anyorder.scan(names["step"], (), torch.ones(1, 2, 3, 4, requires_grad=True))
    assert not any(program.is_one_row for program in programs)
    # Only derivatives hold the first three, and only lines longer than these the last.
    ops = {node.op for program in programs for node in program.scan.nodes}
    assert set(Op) - ops <= {Op.OUTER, Op.PUT, Op.GUARD, Op.OVERWRITE}
    # The comparison is made by torch.func, which cannot run a step that calls autograd.grad.
    # No torch function gives `only_if`, which has tests of its own.
    assert unused <= {"inner_gradient", "only_if", *giving_no_ops()}
