"""A step in, a tape out: watches its Python, records its torch calls, and logs what it read."""
