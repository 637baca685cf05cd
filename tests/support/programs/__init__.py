"""Random Python programs, each run through `anyorder.scan` and through a plain loop."""
