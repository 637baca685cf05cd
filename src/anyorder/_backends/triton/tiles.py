"""Which tiles a fused kernel computes, and from which others. `source.py` only prints them."""

from typing import NamedTuple

import numpy as np

from anyorder._backends.triton.errors import DoesNotFit
from anyorder._backends.triton.lanes import (
    Elements,
    Partition,
    crosses_lanes,
    is_count,
    is_left_to_pytorch,
    sources_of,
    terms_of,
    works_on_lines,
)
from anyorder._ir.ops import Op
from anyorder._ir.scan import Scan

# Compile time grows faster than a kernel's length. An LSTM's second derivative has a few hundred.
_MAX_TILES = 6000


class Tile(NamedTuple):
    """Some elements of one node, one on each lane, for each row of a program."""

    node: int
    packed: bytes  # The elements, in a form that can be hashed.

    @property
    def elements(self) -> Elements:
        return np.frombuffer(self.packed, np.intp)


class Read(NamedTuple):
    """An argument. An op that crosses lanes also needs the place of each lane among its terms."""

    tile: Tile
    places: Elements | None = None


def without_repeats(elements: Elements) -> Elements:
    """What is the same on every lane needs only one."""
    return elements[:1] if (elements == elements[0]).all() else elements


def _tile(node: int, elements: Elements) -> Tile:
    return Tile(node, without_repeats(elements).tobytes())


class Tiles:
    """Works back from a scan's results.

    Attributes:
        results: the tiles of each result.
        state: the tiles of each carry, each with the tile that it takes at the next step.
        reads: every tile and its arguments, in an order in which they can be computed.
    """

    def __init__(self, scan: Scan) -> None:
        if any(is_left_to_pytorch(scan, node) for node in scan.nodes):
            raise DoesNotFit("the step has an op that does not fit in registers")
        self._scan = scan
        self._partition = partition = Partition(scan)
        self.state = {
            _tile(carry, segment): _tile(scan.next_value(carry), segment)
            for carry in scan.carries
            for segment in partition.segments(carry)
        }
        # A final carry is stored from the tiles that hold the state.
        carry_at = {position: carry for carry, position in scan.carries.items()}
        stored = [carry_at.get(position, result.node) for position, result in enumerate(scan.results)]
        self.results = [[_tile(node, segment) for segment in partition.segments(node)] for node in stored]

        reads: dict[Tile, list[Read]] = {}
        pending = [*self.state.values(), *(tile for tiles in self.results for tile in tiles)]
        while pending:
            tile = pending.pop()
            if tile not in reads:
                reads[tile] = self._reads_of(tile)
                pending += [read.tile for read in reads[tile]]
            if len(reads) > _MAX_TILES:
                raise DoesNotFit(f"the step needs a kernel of more than {_MAX_TILES} operations")
        self.reads = dict(sorted(reads.items()))

    def _reads_of(self, tile: Tile) -> list[Read]:
        scan, node, elements = self._scan, self._scan.nodes[tile.node], tile.elements
        if tile.node in scan.carries and tile not in self.state:
            raise DoesNotFit("the step moves its state between lanes")
        if not node.args or is_count(scan, node):
            return []
        if works_on_lines(scan, node):
            line = elements[0] // node.shape[-1]
            return [
                Read(_tile(arg, segment), segment % scan.nodes[arg].shape[-1])
                for arg in dict.fromkeys(node.args)
                for segment in self._partition.segments(arg)
                if segment[0] // scan.nodes[arg].shape[-1] == line
            ]
        if not crosses_lanes(scan, node):
            sources = [(arg, source[elements]) for arg, source in sources_of(scan, node)]
            return [Read(_tile(arg, source)) for arg, source in sources if source[0] >= 0]
        terms = terms_of(scan, node)[elements[0] // (node.shape[-1] if node.op is Op.MATMUL else 1)]
        return [
            Read(_tile(node.args[0], segment), np.searchsorted(terms, segment))
            for segment in self._partition.segments(node.args[0])
            if segment[0] in terms
        ]
