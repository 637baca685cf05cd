"""Only `anyorder._torch` reaches for what PyTorch keeps private, or asks for its version."""

import ast
from pathlib import Path

import pytest
import torch

import anyorder

PACKAGE = Path(anyorder.__file__).parent
# The checker may import nothing of ours, and these report the version.
EXEMPT = ("_torch", "_check", "bench", "__main__.py")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_members():
    holders = [torch.Tensor, torch.nn.LSTM(1, 1), torch.nn.modules.module, torch.ops.aten.add.Tensor]
    holders += [torch.UntypedStorage, torch.autograd.function.BackwardCFunction]
    return {name for holder in holders for name in dir(holder) if is_private(name)}


MEMBERS = private_members()


def private_uses(source):
    tree, found = ast.parse(source), []
    assigned = {x.attr for x in ast.walk(tree) if isinstance(x, ast.Attribute) and type(x.ctx) is ast.Store}
    roots = {"torch", "aten"}
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                path = (
                    f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                ).split(".")
                if path[0] == "torch":
                    roots.add(alias.asname or alias.name)
                    found += [".".join(path)] * any(map(is_private, path))
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            node = ast.Attribute(node.args[0], str(getattr(node.args[1], "value", "")))
            is_reached = ast.unparse(node).partition(".")[0] in roots
            found += [ast.unparse(node)] * (is_reached and is_private(node.attr))
        elif isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            root = ast.unparse(node).partition(".")[0]
            is_ours = ast.unparse(node.value) == "self" and node.attr in assigned
            is_ours |= f"def {node.attr}(" in source
            is_reached = root in roots and (is_private(node.attr) or node.attr == "__version__")
            if is_reached or (node.attr in MEMBERS and not is_ours):
                found.append(ast.unparse(node))
    return found


def test_no_other_package_uses_a_private_name():
    files = [file for file in PACKAGE.rglob("*.py") if file.relative_to(PACKAGE).parts[0] not in EXEMPT]
    uses = {str(file.relative_to(PACKAGE)): private_uses(file.read_text()) for file in files}
    assert not (offenders := {name: found for name, found in uses.items() if found}), str(offenders)


@pytest.mark.parametrize(
    "source",
    [
        "torch._C._get_tracing_state()",
        "from torch.utils._pytree import tree_leaves",
        "import torch._dynamo",
        "from torch.autograd import forward_ad as dual\ndual._current_level",
        "aten._to_copy",
        "x._version",
        "self._parameters",
        "getattr(torch, '_foreach_copy_')",
        "torch.__version__ < '2.14'",
    ],
)
def test_each_way_in_is_found(source):
    assert private_uses(source)
