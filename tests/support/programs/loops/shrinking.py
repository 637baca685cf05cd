"""Cuts a program that disagrees down to the statements that it needs to."""

import ast

from support.programs.loops.comparison import Disagreement, verdict_on_source


def _blocks(tree):
    """Of the loop and of its caller. A `while` is kept whole at its ends, where it makes progress."""
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef) and function.name in ("forward", "program"):
            for node in ast.walk(function):
                if isinstance(node, ast.Return) and isinstance(node.value, ast.List):
                    yield node.value.elts
                elif isinstance(node, ast.FunctionDef | ast.For | ast.While | ast.If | ast.With):
                    yield node.body


def _advances_a_while(node):
    return any(word in ast.unparse(node) for word in ("+= 1", "-= 1", "t == T:", "trail", "now", "break"))


def shrink(source, topic, backend):
    def still_disagrees():
        try:
            verdict_on_source(ast.unparse(tree), backend)
        except Disagreement as error:
            return error.topic == topic
        except (SyntaxError, NameError):
            return False
        return False

    tree = ast.parse(source)
    has_while = any(isinstance(node, ast.While) for node in ast.walk(tree))
    for block in list(_blocks(tree))[::-1]:
        for position in reversed(range(len(block))):
            if has_while and not isinstance(block[position], ast.With) and _advances_a_while(block[position]):
                continue
            removed = block.pop(position)
            if not still_disagrees():
                block.insert(position, removed)
    return ast.unparse(tree) + "\n"
