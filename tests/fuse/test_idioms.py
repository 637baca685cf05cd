"""The census's idioms from public programs: each is fused, and is right to second order."""

import pytest
from support.fusing import assert_same_program

from anyorder.bench.census._case import built
from anyorder.bench.census._idioms import IDIOMS


@pytest.mark.parametrize("idiom", IDIOMS, ids=lambda idiom: idiom[0])
def test_it_is_fused_and_agrees_to_second_order(idiom):
    def program(fuse):
        case = built(IDIOMS[idiom], small=True)
        return case._replace(function=fuse(case.function)).derivatives()

    assert_same_program(program)
