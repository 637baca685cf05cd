"""The intermediate representation: ops, the body graph and `Scan`. It imports neither torch nor our other parts."""
