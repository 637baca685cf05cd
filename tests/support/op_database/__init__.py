"""Holds a fused step to PyTorch on the samples of PyTorch's own operator database.

Importing that database changes global settings, so `entries` is only ever imported in a process of its own.
"""
