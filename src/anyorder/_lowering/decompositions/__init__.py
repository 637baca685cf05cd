"""Ops in terms of others, where PyTorch's decomposition reads values, hides a view, or would be slow.

Each is ordinary PyTorch, and runs once on stand-ins. Importing a module adds its entries to the table.
"""

from anyorder._lowering.decompositions import (  # noqa: F401
    borrowed,
    creation,
    cumulative,
    indexing,
    layers,
    linalg,
    losses,
    movement,
    pooling,
    ranks,
    sampling,
    updates,
    windows,
)
