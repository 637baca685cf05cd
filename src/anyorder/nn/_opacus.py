"""Stored pickles name these classes here."""

from anyorder.nn._adapters.opacus import OpacusHooks, _StandIn

__all__ = ["OpacusHooks", "_StandIn"]
