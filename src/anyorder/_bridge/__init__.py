"""Joins scans to PyTorch: tracing, autograd, `torch.func`, and the choice of backend."""
