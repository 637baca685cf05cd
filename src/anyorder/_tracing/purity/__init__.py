"""Runs a step's bytecode on its real values, and stops before the first thing not known to be harmless."""

from anyorder._bridge.faults import Fault
from anyorder._tracing.purity import allowed, opcodes  # noqa: F401  They fill the tables.
from anyorder._tracing.purity.decoding import Position, place_of
from anyorder._tracing.purity.stores import OutsideStores
from anyorder._tracing.purity.watcher import Host, Watcher

__all__ = ["Fault", "Host", "OutsideStores", "Position", "Watcher", "place_of"]
