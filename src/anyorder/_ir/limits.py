"""How large a scan may be. docs/limits.md states these."""

# A step with more ops runs as a plain loop.
MOST_TRACED_OPS = 5_000

# A recording stops once it has cost this much, and so within about a second. Each ATen op costs 1, and a call
# that is unlike any before it, and so must be decomposed, costs 2 more.
MOST_RECORDED_OPS = 2 * MOST_TRACED_OPS

# A body with more ops, as the derivatives of a large step may have, runs on the eager backend.
MOST_COMPILED_OPS = 20_000

# A step that solves with, factors or takes the determinant of a larger matrix runs as a plain loop.
LARGEST_FACTORED_MATRIX = 48

# A custom backward may call a function that has a custom backward, to this depth.
MOST_NESTED_BACKWARDS = 16

# Each order multiplies the size of a body by two or more, so past this order, one that is already large is
# differentiated no further.
LAST_UNLIMITED_ORDER = 4
MOST_DERIVED_OPS = 10_000
