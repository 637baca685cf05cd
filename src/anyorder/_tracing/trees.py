"""Nested tuples, lists, dicts and dataclasses of tensors, taken apart, named for errors and rebuilt."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Structure(NamedTuple):
    """`container` is `Tensor` at a leaf. `keys` are a dict's, and `fields` a named tuple's or dataclass's."""

    container: type[Any]
    members: tuple["Structure", ...] = ()
    keys: tuple[Any, ...] = ()
    fields: tuple[str, ...] | None = None

    def build(self, leaves: Sequence[Any]) -> Any:
        return leaves[0] if self.container is Tensor else self._build(iter(leaves))

    def build_each(self, columns: Sequence[Sequence[Any]], count: int) -> Iterable[Any]:
        """`count` trees. A column has one leaf of each."""
        if self.container is Tensor:
            return columns[0]
        rows = zip(*columns, strict=True) if columns else [()] * count
        return rows if self.container is tuple and self.is_flat else map(self.build, rows)

    @property
    def is_flat(self) -> bool:
        """Whether it is a tensor, None, or a tuple of tensors, none of which can change once it is made."""
        is_frozen = self.container in (Tensor, type(None)) or issubclass(self.container, tuple)
        return is_frozen and all(member.container is Tensor for member in self.members)

    def _build(self, leaves: Iterator[Any]) -> Any:
        if self.container is Tensor:
            return next(leaves)
        if self.container is type(None):
            return None
        members = [member._build(leaves) for member in self.members]
        if issubclass(self.container, dict):
            return self.container(zip(self.keys, members, strict=True))
        if not issubclass(self.container, (tuple, list)):
            # Its `__init__` has run already, and `__post_init__` need not give the same again.
            instance = object.__new__(self.container)
            for field, member in zip(self.fields or (), members, strict=True):
                object.__setattr__(instance, field, member)
            return instance
        return self.container(members) if self.fields is None else self.container(*members)

    def names(self, name: str) -> list[str]:
        """How the user would write each leaf."""
        if self.container is Tensor:
            return [name]
        return [leaf for i, member in enumerate(self.members) for leaf in member.names(self._name(name, i))]

    def _name(self, name: str, position: int) -> str:
        if self.fields:
            return f"{name}.{self.fields[position]}"
        return f"{name}[{self.keys[position] if self.keys else position!r}]"

    def leaves_of(self, tree: Any, name: str, numbers: bool = False) -> list[Any]:
        """The tensors of a tree of this structure. Lists pass for tuples, and keys may be reordered."""
        if self.container is Tensor:
            if isinstance(tree, Tensor) or (numbers and isinstance(tree, (int, float, complex))):
                return [tree]
            expected = "a tensor"
        elif self.container is type(None):
            if tree is None:
                return []
            expected = "None"
        elif issubclass(self.container, dict):
            if isinstance(tree, dict) and set(tree) == set(self.keys):
                return self._leaves_of_members([tree[key] for key in self.keys], name, numbers)
            expected = f"a dict with keys {list(self.keys)}"
        elif not issubclass(self.container, (tuple, list)):
            if type(tree) is self.container:
                return self._leaves_of_members(
                    [getattr(tree, field) for field in self.fields or ()], name, numbers
                )
            expected = f"a {self.container.__name__}"
        else:
            if isinstance(tree, (tuple, list)) and len(tree) == len(self.members):
                return self._leaves_of_members(tree, name, numbers)
            expected = f"a {self.container.__name__} of {len(self.members)}"
        raise TypeError(f"{name}: expected {expected}, got {describe(tree)}")

    def _leaves_of_members(self, trees: Sequence[Any], name: str, numbers: bool) -> list[Any]:
        if all(member.container is Tensor for member in self.members) and all(
            isinstance(x, Tensor) for x in trees
        ):
            return list(trees)
        pairs = enumerate(zip(self.members, trees, strict=True))
        return [
            leaf
            for i, (member, tree) in pairs
            for leaf in member.leaves_of(tree, self._name(name, i), numbers)
        ]


_LEAF = Structure(Tensor)


def flatten(tree: Any, name: str, numbers: bool = False) -> tuple[list[Tensor], Structure]:
    """With `numbers`, a leaf may be a Python number."""
    if type(tree) is Tensor:
        return [tree], _LEAF
    structure = _structure_of(tree)
    return structure.leaves_of(tree, name, numbers), structure


def _structure_of(tree: Any) -> Structure:
    if type(tree) is Tensor:
        return _LEAF
    if tree is None:
        return Structure(type(None))
    if isinstance(tree, dict):
        container = OrderedDict if isinstance(tree, OrderedDict) else dict
        return Structure(container, tuple([_structure_of(member) for member in tree.values()]), tuple(tree))
    if isinstance(tree, (tuple, list)):
        members = tuple([_structure_of(member) for member in tree])
        return Structure(type(tree), members, (), getattr(tree, "_fields", None))
    if not isinstance(tree, Tensor) and dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        fields = tuple([field.name for field in dataclasses.fields(tree)])
        return Structure(
            type(tree), tuple([_structure_of(getattr(tree, name)) for name in fields]), (), fields
        )
    return _LEAF


def describe(tree: Any) -> str:
    if isinstance(tree, dict):
        return f"a dict with keys {list(tree)}"
    if isinstance(tree, (tuple, list)):
        return f"a {type(tree).__name__} of {len(tree)}"
    if isinstance(tree, Tensor):
        return f"a {tree.dtype} tensor of shape {tuple(tree.shape)}"
    return "None" if tree is None else type(tree).__name__
