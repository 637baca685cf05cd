"""Loops as written: each `for` of a rewritten function asks whether its steps can be one launch.

The loop's own code stays in place, and runs whatever is not launched. A twin of its body is watched.
"""
