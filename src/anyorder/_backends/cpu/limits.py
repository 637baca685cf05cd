"""Bodies that LLVM would take minutes to compile, or that PyTorch's operators run faster."""

from collections import Counter

from anyorder._backends.cpu.elementary import FUNCTIONS
from anyorder._backends.kernel import Unsupported
from anyorder._ir.ops import Op
from anyorder._ir.scan import Scan
from anyorder._ir.signatures import ON_MATRICES

# LLVM's time grows faster than the number of each of these, which expand into branches or long polynomials.
MOST_OF_A_KIND = {
    "matrix products": ({Op.MATMUL, Op.OUTER, *ON_MATRICES}, 800),
    "sines and cosines": ({Op.SIN, Op.COS}, 128),
    "functions such as exp and tanh": (FUNCTIONS.keys(), 1_500),
}


def check_limits(scan: Scan) -> None:
    counts = Counter(node.op for node in scan.nodes)
    for kind, (ops, most) in MOST_OF_A_KIND.items():
        if sum(counts[op] for op in ops) > most:
            raise Unsupported(f"the step or its derivative has more than {most:,} {kind}")
