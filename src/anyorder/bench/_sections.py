"""The list of sections.

A section is a function that takes the `Session` and yields `Table`s; its docstring is its line in `--help`.
To add one, write it in a module of its own and name it here, with any new peer.
"""

from collections.abc import Callable, Iterator

from anyorder.bench import (
    _costs,
    _efficiency,
    _features,
    _gpu,
    _integrations,
    _layers,
    _loops,
    _losses,
    _matrix_states,
    _memory,
    _peers,
    _recurrences,
    _scans,
    _sizes,
)
from anyorder.bench._session import Session
from anyorder.bench._tables import Table

Section = Callable[[Session], Iterator[Table]]

# These run when no section is named.
DEFAULT_SECTIONS: dict[str, Section] = {
    "layers": _layers.layers,
    "higher": _layers.higher,
    "fma": _efficiency.fma,
    "first-call": _efficiency.first_call,
    "memory": _memory.memory,
    "growth": _memory.growth,
    "recompute": _memory.recompute,
    "threads": _efficiency.threads,
    "subnormals": _efficiency.subnormals,
    "avx2": _layers.avx2,
    "packed": _features.packed,
    "cell-calls": _features.cell_calls,
    "own-cell": _features.own_cell,
    "scan-cost": _features.scan_cost,
    "orders": _features.orders,
    "models": _loops.models,
    "fuse-cost": _loops.fuse_cost,
    "costs": _costs.costs,
    "changing-sizes": _sizes.changing_sizes,
    "cumprod": _scans.cumprod,
    "dnc": _scans.dnc,
    "recurrences": _recurrences.recurrences,
    "matrix-states": _matrix_states.matrix_states,
    "losses": _losses.losses,
    "native": _gpu.native,
    "opacus": _integrations.opacus,
    "tensorflow": _integrations.tensorflow,
}
SECTIONS: dict[str, Section] = {**DEFAULT_SECTIONS, "gpu": _gpu.gpu, "gpu-examples": _gpu.gpu_recurrences}

PEERS = (
    *_peers.LAYER_PEERS,
    _peers.COMPILE,
    _peers.DNC,
    _matrix_states.TRANSFORMERS,
    _sizes.SPEECHBRAIN,
    _gpu.CUDNN,
    _gpu.NO_CUDNN,
    _integrations.OPACUS,
    _integrations.TENSORFLOW,
)
