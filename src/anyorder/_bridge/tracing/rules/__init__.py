"""PyTorch's ops, restated in the IR. Importing a module adds its rules to the table."""

from anyorder._bridge.tracing.rules import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    cells,
    creation,
    cumulative,
    indexing,
    movement,
    normalisation,
    ordering,
    products,
    reductions,
)
