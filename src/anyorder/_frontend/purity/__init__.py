"""Runs a step's bytecode on its real values, and stops before the first thing not known to be harmless."""

from anyorder._frontend.purity import allowed, opcodes  # noqa: F401  They fill the tables.
from anyorder._frontend.purity.decoding import Position, place_of
from anyorder._frontend.purity.stores import OutsideStores
from anyorder._frontend.purity.watcher import Host, Watcher
from anyorder._frontend.refusal import Fault

__all__ = ["Fault", "Host", "OutsideStores", "Position", "Watcher", "place_of"]
