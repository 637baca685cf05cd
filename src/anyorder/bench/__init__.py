"""The benchmark. It is a command, `python -m anyorder.bench`, and has no public names."""
