"""PyTorch's ops, restated in the IR. Importing a module adds its rules to the table."""

from anyorder._bridge.tracing.rules import activations, arithmetic, creation, movement, products, reductions

__all__ = ["activations", "arithmetic", "creation", "movement", "products", "reductions"]
