"""The core of ATen, restated in the IR. Importing a module adds its rules to the table."""

from anyorder._lowering.rules import (  # noqa: F401
    activations,
    arithmetic,
    creation,
    derivatives,
    functions,
    indexing,
    inverses,
    linalg,
    movement,
    ordering,
    products,
    reductions,
    special,
)
