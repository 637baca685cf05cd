"""Writes docs/api.md from the public docstrings. With --check, fails if that page is out of date."""

import ast
import inspect
import re
import sys
import textwrap
from pathlib import Path

import torch

import anyorder

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
INTRODUCTION = """# API

Every public name of `anyorder` and `anyorder.nn`, from the docstrings (`python tools/write_api.py` writes
this page). T is the number of steps, and B the batch size. A *row* is one sample of the batch.
[Integrations](integrations.md) has `anyorder.tensorflow`.
"""


def is_ours(member):
    return getattr(member, "__module__", "").startswith("anyorder")


def signature(name, function):
    """As it is written, without annotations, so that it does not vary with the version of Python."""
    arguments = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].args
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    text = f"{name}({re.sub(r'^self(, )?', '', ast.unparse(arguments))})"
    return textwrap.fill(text, 100, subsequent_indent="    ")


def entry(qualified_name, member, owners):
    """`owners` has the first class to show each `forward`, so that its text is not repeated."""
    name = qualified_name.rpartition(".")[2]
    parts = [inspect.cleandoc(member.__doc__)]
    if inspect.isfunction(member):
        parts.insert(0, signature(name, member))
    elif issubclass(member, torch.nn.Module):
        if is_ours(member.__init__):
            parts.insert(0, signature(name, member.__init__))
        parts.append(signature("forward", member.forward))
        if text := member.forward.__doc__:
            owner = owners.setdefault(text, name)
            parts.append(inspect.cleandoc(text) if owner == name else f"As `{owner}.forward`.")
    body = "\n\n".join(parts)
    return f"## {qualified_name}\n\n```text\n{body}\n```\n"


def page():
    members = [
        (f"{m.__name__}.{name}", getattr(m, name)) for m in (anyorder, anyorder.nn) for name in m.__all__
    ]
    owners = {}
    entries = [entry(name, member, owners) for name, member in members if not inspect.ismodule(member)]
    return "\n".join([INTRODUCTION, *entries])


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(page(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page():
        sys.exit("docs/api.md is out of date: run python tools/write_api.py")
