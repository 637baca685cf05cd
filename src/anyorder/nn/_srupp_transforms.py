"""Stored pickles name these classes here."""

from anyorder.nn._sru.transforms import Attention, LowRank

__all__ = ["Attention", "LowRank"]
