"""The allow-list: all that a step may run natively, and stand-ins for what would otherwise run user code."""

from anyorder._tracing.purity.allowed import (  # noqa: F401
    arrays,
    containers,
    distributions,
    exporting,
    forwarding,
    iterators,
    objects,
    scalars,
    scripts,
    stateless,
    tensors,
    wrappers,
)
