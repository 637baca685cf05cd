"""Turns the calls that a step made into a `Scan`.

Each distinct call is decomposed once into a small core of ATen ops (`decomposing`). A tape of calls becomes a
graph of those, with views and writes resolved (`terms`). One analysis follows the batch through it (`axes`),
the `rules` restate each op for one row (`rows`), and `program` closes the body and gathers its operands.
"""
