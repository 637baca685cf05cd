"""A mock `cuda` or `mps` device for a CPU build of PyTorch, and pytest run on it.

    PYTHONPATH=tests python -m support.mock_device cuda tests/devices/on_mock

PyTorch's autocast lists, device checks and autograd threads are the real ones. The refusals of float64 on
MPS, and of traffic with the host during a capture, are imitated. It has no cuDNN, no streams and no timing.
A process has one such device, from before it imports torch until it ends.
"""
