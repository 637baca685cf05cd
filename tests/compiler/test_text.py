import dataclasses
import textwrap

import pytest
from support.bodies import ALL_BODIES, spiking

from anyorder._ir import text
from anyorder._ir.graph import Graph
from anyorder._ir.limits import MOST_NESTED_BACKWARDS
from anyorder._ir.ops import DType, MalformedScan, Op
from anyorder._ir.scan import Role
from anyorder._ir.verify import verify
from anyorder._transforms.hazards import tracking_absence
from anyorder._transforms.jvp import jvp
from anyorder._transforms.saving import with_saved
from anyorder._transforms.schedule import schedule
from anyorder._transforms.vjp import vjp

EXAMPLE = textwrap.dedent(text.__doc__.split("\n\n")[1])


@pytest.mark.parametrize("make", ALL_BODIES)
def test_derived_scans_are_valid_and_survive_a_round_trip(make):
    scan = dataclasses.replace(make().scan(reverse=True, masked=True), tracks_absence=True)
    scan = tracking_absence(scan)
    for _ in range(3):
        wanted = tuple(port.dtype.is_float for port in scan.inputs)
        saving = with_saved(scan, len(scan.results), wanted)
        forward = [] if make is spiking else [jvp(saving, wanted).scan]
        for each in (saving, schedule(scan).scan, *forward):
            assert text.parse(text.to_text(verify(each))) == each
        scan = vjp(saving, len(scan.results), (True,) * len(saving.results), wanted).scan


def test_the_documented_example_parses():
    assert text.to_text(text.parse(EXAMPLE)) == EXAMPLE


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("scan 2", "scan 3", "format version 3"),
        ("mul %0 %3", "mul %0 %5", "not before it"),
        ("mul %0 %3", "mul %0 %1", "mul cannot take"),
        ("0 0 4 1 float32", "0 6 10 1 float32", "slice cannot take"),
        ("float32[4]", "float32[5]", "gives shape"),
        ("float32[4]", "float64[4]", "gives float32"),
        ("cast %1 float32", "cast %1 float16", "not a valid DType"),
        ("cast %1 float32", "const 1e300", "does not fit"),
        ("carry %4", "carry %5", "carries enter"),
        ("sequence %5", "sequence %5 %5", "only a total"),
        ("sequence %5", "sequence %5\nwitness input 0 7", "cannot have witnesses"),
        ("mul %0 %3", "custom %0 %3 1", "must follow a backward"),
        ("%4 = mul", "  %0 = row float32[8]\n%4 = mul", "must follow a backward"),
        ("%4 = mul %0 %3", "  %0 = row float32[8]\n%4 = custom %0 %3 1", "does not fit its arguments"),
        ("live=%2", "live=%1", "live steps"),
        ("mul", "system", "not a valid Op"),
    ],
)
def test_an_invalid_scan_is_refused_even_with_a_right_checksum(old, new, message):
    with pytest.raises(MalformedScan, match=message):
        text.parse(text.with_checksum(EXAMPLE.rpartition("\n")[0].replace(old, new)))


def test_a_change_that_leaves_a_valid_scan_is_refused():
    with pytest.raises(MalformedScan, match="checksum"):
        text.parse(EXAMPLE.replace("mul", "add"))


def test_backwards_nest_only_so_deep():
    def nested(depth):
        graph = Graph()
        seed, _, x = (graph.input(Role.ROW, (2,), DType.FLOAT32) for _ in range(3))
        share = graph.add(Op.CUSTOM, [seed, x], (nested(depth - 1), 1)) if depth else seed
        return graph.finish([(Role.ROW, share)])

    deepest = nested(MOST_NESTED_BACKWARDS)
    assert text.parse(text.to_text(deepest)) == deepest
    with pytest.raises(MalformedScan, match="nested more than"):
        text.parse(text.to_text(nested(MOST_NESTED_BACKWARDS + 1)))
