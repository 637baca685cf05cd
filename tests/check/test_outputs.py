"""Every part of a result is checked or named."""

import collections
import dataclasses
import functools
import types

import numpy as np
import pytest
import torch
from torch import distributions, nn, randn

import anyorder


class Slotted:
    __slots__ = ("__hidden", "unset")

    def __init__(self, y):
        self.__hidden = y


class Cyclic:
    def __init__(self, y):
        self.owner, self.parts = self, [{"y": y}]


@dataclasses.dataclass
class WithExtra:
    label: str

    def holding(self, y):
        self.extra = y
        return self


OPENED = {
    "output[1].loc": lambda y: distributions.Normal(y, 1.0),
    "output[1].base_dist.loc": lambda y: distributions.Independent(distributions.Normal(y, 1.0), 1),
    "output[1].logits": lambda y: distributions.Categorical(logits=y),
    "output[1].y": lambda y: types.SimpleNamespace(y=y, count=3, mask=np.ones(2, bool)),
    "output[1]._Slotted__hidden": Slotted,
    "output[1].parts[0]['y']": Cyclic,
    "output[1].extra": lambda y: WithExtra("a").holding(y),
    "output[1].data[0]": lambda y: collections.UserList([y]),
    "a deque": lambda y: collections.deque([y]),
    "a sparse tensor": lambda y: y.to_sparse(),
    "a nested tensor": lambda y: torch.nested.as_nested_tensor([y[0], y[1, :2]], layout=torch.jagged),
}
NAMED = {
    "ndarray": lambda y: y.detach().numpy(),
    "float": lambda y: y.sum().item(),
    "float32": lambda y: np.float32(y.sum().item()),
    "function": lambda y: lambda: y,
    "generator": lambda y: (row for row in y),
    "set": lambda y: {y},
    "partial": lambda y: functools.partial(torch.add, y),
    "ValueError": ValueError,
    "Tanh": lambda y: nn.Tanh(),
}


@pytest.mark.parametrize("case", OPENED)
def test_an_object_is_opened(case):
    def check(inner):
        return anyorder.check_gradients(lambda x: (x, OPENED[case](inner(x))), randn(2, 3), order=1)

    right = check(torch.sin)
    assert right.ok and not right.is_unresolved and not right.unopened, right
    assert not check(lambda x: x + x.detach()).ok


def test_a_part_of_an_object_is_called_by_its_path():
    report = anyorder.check_gradients(lambda x: Cyclic(x.log()), -torch.ones(2))
    assert [finding.name for finding in report.findings] == ["output.parts[0]['y']"]


@pytest.mark.parametrize("kind", NAMED)
def test_what_cannot_be_opened_is_named(kind):
    with pytest.warns(UserWarning, match=rf"Not checked, .*: output\['b'\] \({kind}\)"):
        anyorder.assert_gradients(lambda x: {"a": x.sin(), "b": NAMED[kind](x)}, randn(2, 3))


def test_a_result_with_no_tensor_names_what_it_has():
    with pytest.raises(ValueError, match=r"but returned only output \(ndarray\)"):
        anyorder.check_gradients(NAMED["ndarray"], randn(3))
