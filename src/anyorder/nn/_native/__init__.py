"""RNN, GRU and LSTM by PyTorch's own ops, which is their route on an accelerator."""
