"""The one refusal that this backend can answer by itself."""

from anyorder._backends.kernel import Unsupported


class DoesNotFit(Unsupported):
    """Too much for one kernel. Several smaller ones may do, which is not so when a kernel fails to build."""
