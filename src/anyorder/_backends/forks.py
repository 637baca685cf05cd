"""What a fork must wait for, and what its child must know. `import anyorder` sets this up."""

import os
import threading

# Held while a backend loads or compiles. The locks taken then, Python's and LLVM's, would never be released
# in a child, where only the forking thread lives on.
compiling = threading.RLock()
is_child = False


def _enter_child() -> None:
    global is_child
    is_child = True
    compiling.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compiling.acquire, after_in_parent=compiling.release, after_in_child=_enter_child
    )
