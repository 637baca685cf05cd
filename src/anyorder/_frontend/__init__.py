"""Python in, `Scan` out: watches a step, records its calls and lowers them."""
