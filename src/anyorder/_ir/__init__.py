"""The intermediate representation: ops, the body graph and `Scan`. No torch here."""
