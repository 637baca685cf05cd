"""Turns a step written in PyTorch into a `Scan`.

The step runs on proxies (`proxy`), which only note each call on a tape (`recorder`). The `rules` then restate
the tape's calls in the IR (`tape`), and `program` closes the body into a scan. A tape is plain, hashable
data, so a step that has been seen before costs no more than its recording.
"""
