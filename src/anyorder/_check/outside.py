"""The trainable tensors that a function uses, though the checker cannot put copies in their place."""

from collections import deque
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anyorder._check.graph import nodes
from anyorder._check.probe import Probe
from anyorder._check.state import references
from anyorder._check.subject import Subject
from anyorder._check.tree import named_tensors

_MOST_OBJECTS = 20_000  # Searched for a name. A global may lead to a whole data set.


def outside_tensors(probe: Probe, subject: Subject) -> list[str]:
    """Their names, as the function or its arguments reach them, or else their shapes."""
    found = _used_by(probe, subject)
    if found:  # One that a call makes for itself is another in the next.
        found = {key: x for key, x in _used_by(probe, subject).items() if key in found}
    names = _names_of(set(found), {"": subject.fn, **subject.named_arguments})
    return [names.get(key, f"a {type(x).__name__} of shape {tuple(x.shape)}") for key, x in found.items()]


def _used_by(probe: Probe, subject: Subject) -> dict[int, Tensor]:
    """The graph lacks those that the function detaches, and no op sees those that only a kernel reads."""
    with _Arguments() as arguments, probe.run() as run:
        in_graph = {id(node.variable): node.variable for node in nodes(run) if hasattr(node, "variable")}
    ours = set(map(id, [*run.leaves, *subject.inputs.values(), *subject.parameters.values()]))
    given = {key: x for key, x in arguments.leaves.items() if key not in ours}
    return given | {key: x for key, x in in_graph.items() if key not in set(map(id, run.leaves))}


class _Arguments(TorchFunctionMode):
    """Collects the trainable leaves that are given to any op."""

    def __init__(self) -> None:
        super().__init__()
        self.leaves: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in named_tensors([args, kwargs], "").values():
            if type(x) in (Tensor, nn.Parameter) and x.requires_grad and x.is_leaf:
                self.leaves[id(x)] = x
        return func(*args, **(kwargs or {}))


def _names_of(wanted: set[int], roots: dict[str, Any]) -> dict[int, str]:
    names: dict[int, str] = {}
    seen: dict[int, Any] = {}
    pending = deque(roots.items())
    while pending and len(names) < len(wanted) and len(seen) < _MOST_OBJECTS:
        name, value = pending.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if id(value) in wanted:
            names[id(value)] = name
        elif isinstance(value, nn.Module):
            pending += value.named_parameters(name)
        else:
            pending += references(getattr(value, "__self__", value), name).items()
    return names
