"""Random cells, compared with a plain loop. `python -m support.fuzzing` is the long run."""
