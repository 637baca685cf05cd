import dataclasses
import textwrap

import pytest
from support.bodies import BODIES

from anyorder._ir import text
from anyorder._ir.ops import MalformedScan
from anyorder._ir.verify import verify
from anyorder._transforms.jvp import jvp
from anyorder._transforms.saving import with_saved
from anyorder._transforms.schedule import schedule
from anyorder._transforms.vjp import vjp

EXAMPLE = textwrap.dedent(text.__doc__.split("\n\n")[1])


@pytest.mark.parametrize("make", BODIES)
def test_derived_scans_are_valid_and_survive_a_round_trip(make):
    scan = dataclasses.replace(make().scan(reverse=True, masked=True), keep_subnormals=True)
    for _ in range(3):
        wanted = tuple(index != scan.live for index in range(len(scan.inputs)))
        saving = with_saved(scan, len(scan.results), wanted)
        for each in (saving, schedule(scan).scan, jvp(scan, wanted).scan):
            assert text.parse(text.to_text(verify(each))) == each
        scan = vjp(saving, len(scan.results), (True,) * len(saving.results), wanted).scan


def test_the_documented_example_parses():
    assert text.to_text(text.parse(EXAMPLE)) == EXAMPLE


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("scan 1", "scan 2", "format version 2"),
        ("mul %0 %1", "mul %0 %4", "not before it"),
        ("0 0 4 1 [4]", "0 6 10 1 [4]", "slice cannot take"),
        ("0 0 4 1 [4]", "0 0 4 1 [5]", "gives shape"),
        ("carry %3", "carry %4", "carries enter"),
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
