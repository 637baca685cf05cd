"""Looks at what the lowering does with the steps that run within a block."""

import contextlib
import functools
from unittest import mock

from anyorder._lowering import decomposing, program
from anyorder._lowering.complex.formulas import never_in_a_body
from anyorder._lowering.rules.creation import made_before_the_launch
from anyorder._lowering.rules.derivatives import flag, keep
from anyorder._lowering.table import DECOMPOSITIONS, RULES
from anyorder._tracing.cache import forget_all


@contextlib.contextmanager
def programs_run():
    programs, run = [], program.Program.run

    def noting(self, *args):
        programs.append(self)
        return run(self, *args)

    with mock.patch.object(program.Program, "run", noting):
        yield programs


@contextlib.contextmanager
def unreached():
    """The names of the rules, and of the decompositions, whose functions have not yet been called."""
    functions = {name: rule.restate for name, rule in RULES.items()}, dict(DECOMPOSITIONS)
    left = [set(table) for table in functions]

    def noting(kind, function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            left[kind] -= {name for name, other in functions[kind].items() if other is function}
            return function(*args, **kwargs)

        return call

    decomposing.decompose.cache_clear()
    program._assemble.cache_clear()
    forget_all()
    rules = {name: rule._replace(restate=noting(0, rule.restate)) for name, rule in RULES.items()}
    decompositions = {name: noting(1, function) for name, function in DECOMPOSITIONS.items()}
    with mock.patch.dict(RULES, rules), mock.patch.dict(DECOMPOSITIONS, decompositions):
        yield left
    decomposing.decompose.cache_clear()


def giving_no_ops():
    """The names of the rules whose work is done before a body is made."""
    return {
        name
        for name, rule in RULES.items()
        if rule.restate in (made_before_the_launch, never_in_a_body, keep, flag)
    }
