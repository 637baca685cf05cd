"""The names that pickles hold: `anyorder.nn` for all that is ours, and those of earlier releases.

A name here stays for good. The code behind it is free to move.
"""

import sys
from types import ModuleType
from typing import Any

from anyorder._functional.fuse import call_fused
from anyorder._functional.fused_modules import restore_fused
from anyorder._functional.wrappers import fused_callable
from anyorder.nn import _variants
from anyorder.nn._adapters.opacus import OpacusHooks, _StandIn
from anyorder.nn._convert import restore_converted
from anyorder.nn._layer_norm import LayerNorm
from anyorder.nn._sru.transforms import Attention, LowRank
from anyorder.nn._state_layout import StateLayout

_CELLS = {
    name: getattr(_variants, name)
    for name in ("IndRNNCell", "LayerNormGRUCell", "LayerNormLSTMCell", "MinGRUCell", "sLSTMCell")
}
_OPACUS = {"OpacusHooks": OpacusHooks, "_StandIn": _StandIn}
_TRANSFORMS = {"Attention": Attention, "LowRank": LowRank}

# What a pickle may hold besides the public classes.
_PARTS = [
    *(*_CELLS.values(), *_OPACUS.values(), *_TRANSFORMS.values(), LayerNorm, StateLayout),
    *(call_fused, fused_callable, restore_converted, restore_fused),
]
# Where the two releases that were numbered 0.1.0 had them.
_OLD_NAMES: dict[str, dict[str, Any]] = {
    "anyorder._functional.fuse": {"_call": call_fused, "_restored": restore_fused},
    "anyorder.nn._adapters.opacus": _OPACUS,
    "anyorder.nn._convert": {"_blank_fused_subclass": restore_converted},
    "anyorder.nn._layer_norm": {"LayerNorm": LayerNorm},
    "anyorder.nn._opacus": _OPACUS,
    "anyorder.nn._sru.transforms": _TRANSFORMS,
    "anyorder.nn._srupp_transforms": _TRANSFORMS,
    "anyorder.nn._state_layout": {"StateLayout": StateLayout},
    "anyorder.nn._variants": _CELLS,
}


def name_for_pickles(package: str) -> None:
    home = sys.modules[package]
    for each in (*_PARTS, *[getattr(home, name) for name in home.__all__]):
        each.__module__ = package
        setattr(home, each.__name__, each)
    for name, members in _OLD_NAMES.items():  # An import takes what it finds here, with no need of a file.
        vars(sys.modules.setdefault(name, ModuleType(name))).update(members)
