"""A handler for each opcode of CPython 3.10 to 3.14 that a step may use."""

from anyorder._tracing.purity.opcodes import (  # noqa: F401
    collections,
    control,
    exceptions,
    expressions,
    functions,
    patterns,
    variables,
)
