"""Triton functions that sort, index and scan short lines. Each takes and gives tiles of (rows, lanes).

`lane` numbers the lanes of a line, and those from `width` on may hold anything. Every lane is compared with
every other, so nothing is atomic and the order of a sum is fixed.
"""

from anyorder._ir.ops import DType

# What `collect` is given where one value must come through unchanged. A sum would lose the sign of a zero.
BITS = {
    DType.BOOL: "{0}.to(tl.int32)",
    DType.INT64: "{0}",
    DType.FLOAT32: "{0}.to(tl.int32, bitcast=True)",
    DType.FLOAT64: "{0}.to(tl.int64, bitcast=True)",
}
FROM_BITS = {
    DType.BOOL: "{0} != 0",
    DType.INT64: "{0}",
    DType.FLOAT32: "{0}.to(tl.float32, bitcast=True)",
    DType.FLOAT64: "{0}.to(tl.float64, bitcast=True)",
}

LINE_FUNCTIONS = """
@jit
def collect(values, keys, within, wanted):
    matches = within[:, None, :] & (keys[:, None, :] == wanted[:, :, None])
    return tl.reduce(tl.where(matches, values[:, None, :], 0), 2, add).to(values.dtype)

@jit
def nearest(index, width):
    return tl.minimum(tl.maximum(index, 0), width - 1).to(tl.int32)

@jit
def ranks(x, lane, width):
    own, other = x[:, :, None], x[:, None, :]
    is_less = (other < own) | ((own != own) & (other == other))
    is_tied = (other == own) | ((own != own) & (other != other))
    comes_first = is_less | (is_tied & (lane[:, None, :] < lane[:, :, None]))
    return tl.reduce((comes_first & (lane[:, None, :] < width)).to(tl.int32), 2, add).to(tl.int32)

@jit
def recur(a, b, turn, width):
    h = b
    for k in range(1, width):
        before = tl.reduce(tl.where(turn == k - 1, h, 0), 1, add)[:, None]
        h = tl.where(turn == k, a * before + b, h)
    return h

"""
