"""Recurrent layers and cells that are fused at every order of derivative."""

from anyorder.nn._cells import GRUCell, LSTMCell, RNNCell
from anyorder.nn._layers import GRU, LSTM, RNN
from anyorder.nn._sru import SRU, SRUCell
from anyorder.nn._srupp import SRUpp, SRUppCell

__all__ = ["GRU", "LSTM", "RNN", "SRU", "GRUCell", "LSTMCell", "RNNCell", "SRUCell", "SRUpp", "SRUppCell"]
