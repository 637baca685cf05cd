"""What the tests and the fuzzers share. For all of them, a bug in the compiler is a failure."""

import os

os.environ["ANYORDER_RAISE_FAULTS"] = "1"
