"""The scans over single numbers that `linear_scan` and `cumprod` launch. They need no tracing."""

from collections.abc import Callable
from functools import cache

from anyorder._ir.graph import Graph, Value
from anyorder._ir.scan import Role, Scan

# Takes the carry and one number of each sequence. Gives the next carry and the output.
ScalarStep = Callable[..., tuple[Value, Value]]


def linear_step(h: Value, a: Value, b: Value) -> tuple[Value, Value]:
    return a * h + b, a * h + b


def product_step(product: Value, x: Value) -> tuple[Value, Value]:
    return product * x, product * x


def exclusive_product_step(product: Value, x: Value) -> tuple[Value, Value]:
    return product * x, product


@cache
def scalar_scan(step: ScalarStep, inputs: int, reverse: bool) -> Scan:
    graph = Graph()
    carry, output = step(
        graph.input(Role.CARRY, ()), *[graph.input(Role.SEQUENCE, ()) for _ in range(inputs)]
    )
    return graph.finish([(Role.CARRY, carry), (Role.SEQUENCE, output)], reverse=reverse, keep_subnormals=True)
