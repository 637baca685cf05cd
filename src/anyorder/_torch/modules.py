"""What an `nn.Module` keeps to itself: its tables and hooks."""

import torch


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it runs more than its `forward`."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    shared = torch.nn.modules.module
    return any(getattr(module, kind, True) or getattr(shared, f"_global{kind}", True) for kind in kinds)
