"""Where PyTorch is no oracle: its result is unspecified, or is less accurate than ours."""

import re

import torch
from support.op_database.trials import HUGE

# Their values are whatever the memory held.
NO_VALUES = {"empty_like", "new_empty", "new_empty_strided"}

# By a pattern for the entry's name.
_TOLERANCES = {
    "hardsigmoid": 1e-7,  # It rounds the slope to float32.
    "lgamma|digamma|polygamma": 1e-7,  # Its trigamma has nine digits.
    "cosine_similarity": 1e-7,  # At a vector of zeros, terms of 1e8 cancel in the curvature.
    "binary_cross_entropy$": 1e-7,  # It adds 1e-12 to the factors of the curvature.
}

# Patterns for the entry's name, and for the trial's label and dtype and the order that differs.
_UNSPECIFIED = [
    # Which of several equal elements is picked.
    ("^(topk|kthvalue)$", "kinks|zeros|large|not finite|int|bool"),
    # Whether an infinity gives NaN depends on the order of its arithmetic.
    ("^(var|std)_mean|interpolate.*linear|polygamma|conv_transpose", "not finite"),
    # Whether a variance that overflows gives NaN does too.
    ("(layer|group)_norm", "not finite"),
    # Which of several NaNs is picked.
    ("max_pool", "not finite"),
    # C leaves open what an infinity becomes as an integer.
    ("^int$", "not finite"),
    # At zero times the logarithm of a negative number, its two mixed derivatives differ from each other.
    ("xlog(1p)?y", "(kinks|large).*order 2"),
    # Scores of 1e9 leave the derivatives of a softmax few digits.
    ("linear_cross_entropy", "large"),
    ("scaled_dot_product_attention", "large.*order [12]"),
    # At a pole its trigamma is a large number that rounding left finite.
    ("polygamma", "kinks|large"),
]

_SUMS_OF_PRODUCTS = r"mm$|mv$|matmul|dot$|^inner|einsum|\.(bi)?linear$|\.conv\dd"


def with_one_right_result(name, trial):
    """`-inf + HUGE * HUGE` is `-inf` by a fused multiply-add, and else NaN. BLAS chooses by processor."""
    if trial.label != "not finite" or not re.search(_SUMS_OF_PRODUCTS, name):
        return trial
    tensors = [x.masked_fill(x == HUGE, 1e50) if x.dtype is torch.float64 else x for x in trial.tensors]
    return trial._replace(tensors=tensors)


def tolerance_for(name):
    return max([0.0, *[value for pattern, value in _TOLERANCES.items() if re.search(pattern, name)]])


def is_unspecified(name, trial):
    return any(re.search(entries, name) and re.search(trials, trial) for entries, trials in _UNSPECIFIED)
