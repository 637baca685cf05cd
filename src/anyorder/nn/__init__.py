"""Recurrent layers and cells that are fused at every order of derivative."""

from anyorder.nn._adapters.fx import make_leaves as _make_leaves
from anyorder.nn._adapters.quantization import warn_when_passed_over as _warn_when_passed_over
from anyorder.nn._adapters.torchscript import adapt_to_torchscript as _adapt_to_torchscript
from anyorder.nn._cells import GRUCell, LSTMCell, RNNCell
from anyorder.nn._dnc import DNC, DNCWeightings
from anyorder.nn._dnc_memory import DNCState
from anyorder.nn._layers import GRU, LSTM, RNN
from anyorder.nn._pickling import name_for_pickles as _name_for_pickles
from anyorder.nn._recurrent import Recurrent
from anyorder.nn._sru.sru import SRU, SRUCell
from anyorder.nn._sru.srupp import SRUpp, SRUppCell
from anyorder.nn._variants import IndRNN, LayerNormGRU, LayerNormLSTM, MinGRU, sLSTM

__all__ = [
    "DNC",
    "GRU",
    "LSTM",
    "RNN",
    "SRU",
    "DNCState",
    "DNCWeightings",
    "GRUCell",
    "IndRNN",
    "LSTMCell",
    "LayerNormGRU",
    "LayerNormLSTM",
    "MinGRU",
    "RNNCell",
    "Recurrent",
    "SRUCell",
    "SRUpp",
    "SRUppCell",
    "sLSTM",
]

_name_for_pickles(__name__)
_warn_when_passed_over(GRU, LSTM, RNNCell, GRUCell, LSTMCell)
_modules = [globals()[_name] for _name in __all__ if hasattr(globals()[_name], "forward")]
_adapt_to_torchscript(_modules)
_make_leaves(_modules)
