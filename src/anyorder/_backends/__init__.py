"""Each backend runs one scheduled `Scan` on tensors. None of them knows any cell."""
