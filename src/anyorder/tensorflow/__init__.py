"""SRU, LSTM and GRU for TensorFlow, on the CPU kernels and differentiable to any order.

Needs the `tensorflow` extra.
"""

from anyorder.tensorflow._layers import gru, lstm, sru

__all__ = ["gru", "lstm", "sru"]
