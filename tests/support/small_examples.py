"""The example recurrences at sizes that compile and run quickly."""

from functools import partial

from anyorder.bench._examples import EXAMPLES

# For each example, its sizes and its input's shape: small and odd, then all equal, then with one row.
SIZES = {
    "mamba": [((6, 4, 2), (7, 3, 6)), ((5, 5, 5), (5, 5, 5)), ((33, 16, 1), (9, 1, 33))],
    "delta-rule": [((10, 2), (7, 3, 10)), ((16, 4), (4, 4, 16)), ((40, 1), (9, 1, 40))],
    "spiking": [((20, 9), (30, 3, 20)), ((24, 24), (24, 24, 24)), ((9, 70), (30, 1, 9))],
    "kalman": [((3, 2), (7, 5, 2)), ((4, 4), (4, 4, 4)), ((9, 1), (6, 1, 1))],
    "river": [((5,), (30, 5, 3)), ((3,), (3, 3, 3)), ((1,), (40, 1, 3))],
    "biquad": [((), (50, 5)), ((), (3, 3)), ((), (70, 1))],
    "conv-gru": [((2, 3), (3, 2, 2, 4, 5)), ((3, 3), (3, 3, 3, 3, 3)), ((1, 17, 5), (2, 1, 1, 6, 1))],
    "decoder": [((11, 6, 5), (3, 4, 6)), ((5, 5, 5), (5, 5, 5)), ((70, 33, 3), (1, 1, 33))],
    "lru": [((4, 5), (9, 3, 4)), ((4, 4), (4, 4, 4)), ((1, 35), (20, 1, 1))],
    "neural-ode": [((2, 7, 5), (3, 2)), ((4, 4, 4), (4, 4)), ((19, 40, 3), (1, 19))],
    "crf": [((5,), (7, 3, 5)), ((4,), (4, 4, 4)), ((37,), (6, 1, 37))],
    "pendulums": [((2,), (20, 3, 2)), ((4,), (4, 4, 4)), ((1,), (30, 1, 1))],
}


def small(name, case=0):
    sizes, shape = SIZES[name][case]
    return EXAMPLES[name]._replace(model=partial(EXAMPLES[name].model, *sizes), sizes={}, shape=shape)
