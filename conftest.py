"""Keeps the kernels of every suite, and of the processes that it starts, out of the user's own cache."""

import os
import tempfile


def pytest_configure(config):
    if not os.environ.get("ANYORDER_CACHE_DIR"):
        folder = tempfile.TemporaryDirectory(prefix="anyorder-kernels-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["ANYORDER_CACHE_DIR"] = folder.name
