"""The ops of the core that ATen lacks. Their kernels serve stand-ins, and work before a launch."""

from collections.abc import Callable

import torch
from torch import Tensor

from anyorder._ir.ops import Form

_LIBRARY = torch.library.Library("anyorder", "FRAGMENT")
_LIBRARY.define("recur(Tensor x, Tensor addend, int dim, bool reverse) -> Tensor")
_LIBRARY.define("with_history(Tensor x, Tensor history) -> Tensor")
_LIBRARY.define("solve_system(Tensor x, Tensor target, int form) -> Tensor")
_LIBRARY.define("lower_factor(Tensor x) -> Tensor")


def _recur(factors: Tensor, addends: Tensor, dim: int, reverse: bool) -> Tensor:
    """h[i] = factors[i] h[i-1] + addends[i], by doubling the span that each element covers."""
    a, h = [(x.flip(dim) if reverse else x.clone()).movedim(dim, 0) for x in (factors, addends)]
    span = 1
    while span < len(h):
        h = torch.cat([h[:span], a[span:] * h[:-span] + h[span:]])
        a, span = torch.cat([a[:span], a[span:] * a[:-span]]), 2 * span
    h = h.movedim(0, dim)
    return (h.flip(dim) if reverse else h).contiguous()


def with_history(x: Tensor, history: Tensor) -> Tensor:
    """One value, with the derivatives of another."""
    return x.detach() + torch.where(history.isfinite(), history - history.detach(), 0).to(x.dtype)


def _solve_system(matrix: Tensor, target: Tensor, form: int) -> Tensor:
    """Both are stacks of matrices, whatever their shapes. A singular one raises nothing."""
    matrix, target = (
        matrix[(None,) * (target.ndim - matrix.ndim)],
        target[(None,) * (matrix.ndim - target.ndim)],
    )
    solution: Tensor
    if form == Form.GENERAL:
        solution = torch.linalg.solve_ex(matrix, target).result
    else:
        solution = torch.linalg.solve_triangular(matrix, target, upper=form == Form.UPPER)
    return solution.contiguous()


def _lower_factor(matrix: Tensor) -> Tensor:
    """Cholesky's, or NaN if there is none."""
    factor, failure = torch.linalg.cholesky_ex(matrix)
    return torch.where(failure[..., None, None] == 0, factor, torch.nan).contiguous()


_LIBRARY.impl("solve_system", _solve_system, "CompositeImplicitAutograd")
_LIBRARY.impl("lower_factor", _lower_factor, "CompositeImplicitAutograd")
_LIBRARY.impl("recur", _recur, "CompositeImplicitAutograd")
_LIBRARY.impl("with_history", with_history, "CompositeImplicitAutograd")

recur: Callable[[Tensor, Tensor, int, bool], Tensor] = torch.ops.anyorder.recur.default
solve_system: Callable[[Tensor, Tensor, int], Tensor] = torch.ops.anyorder.solve_system.default
lower_factor: Callable[[Tensor], Tensor] = torch.ops.anyorder.lower_factor.default

# Unlike `x`, which it equals, this belongs to one step, and a gradient by it is its own.
_LIBRARY.define("own(Tensor x) -> Tensor")
# From here on, nothing may change `x` in place.
_LIBRARY.define("keep(Tensor x) -> ()")
# Gives `x`. Its sources get `shares`, which were computed from stand-ins for its cotangents and for itself.
_LIBRARY.define(
    "custom(Tensor[] x, Tensor[] cotangents, Tensor[] selves, Tensor[] sources, Tensor[] shares) -> Tensor[]"
)
_LIBRARY.define("inner_gradient(Tensor[] x, Tensor[] seeds, Tensor source) -> Tensor")
# These four never run before a launch, so their kernels give only shapes.
_LIBRARY.impl("own", torch.zeros_like, "CompositeImplicitAutograd")
_LIBRARY.impl("keep", lambda x: None, "CompositeImplicitAutograd")
_LIBRARY.impl("custom", lambda x, *_: list(map(torch.zeros_like, x)), "CompositeImplicitAutograd")
_LIBRARY.impl(
    "inner_gradient", lambda x, seeds, source: torch.zeros_like(source), "CompositeImplicitAutograd"
)

OWN, KEEP = torch.ops.anyorder.own.default, torch.ops.anyorder.keep.default
CUSTOM, GRADIENT = torch.ops.anyorder.custom.default, torch.ops.anyorder.inner_gradient.default

# The step was told this about `x.requires_grad`. With no answer, it has set that flag.
_LIBRARY.define("flag(Tensor x, bool? answer) -> ()")
_LIBRARY.impl("flag", lambda x, answer: None, "CompositeImplicitAutograd")
FLAG = torch.ops.anyorder.flag.default

# Gives `x` if the flag is set. Otherwise it gives zeros, which have no derivative.
_LIBRARY.define("only_if(Tensor x, Tensor flag) -> Tensor")
_LIBRARY.impl("only_if", lambda x, flag: torch.where(flag, x, 0), "CompositeImplicitAutograd")
ONLY_IF = torch.ops.anyorder.only_if.default


def choose(flag: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Within a recorded step: `a if flag else b`, for a boolean with no axes and two tensors that are alike.

    Unlike `torch.where`, it gives the side that is not taken no derivative at all, rather than a zero one. So
    an infinity or NaN that is computed there reaches no gradient, at any order.
    """
    if a.is_complex():
        return torch.complex(choose(flag, a.real, b.real), choose(flag, a.imag, b.imag))
    if a.is_floating_point():
        a, b = ONLY_IF(a, flag), ONLY_IF(b, flag.logical_not())
    return torch.where(flag, a, b)


# The real part of a complex tensor, or with an index of 1 its imaginary part.
_LIBRARY.define("part(Tensor x, int index) -> Tensor")
_LIBRARY.impl("part", lambda x, index: (x.imag if index else x.real).clone(), "CompositeImplicitAutograd")
PART = torch.ops.anyorder.part.default

# Ones where dropout at this rate keeps an element, and zeros elsewhere. `noise.py` draws them.
_LIBRARY.define(
    "survivors(Tensor x, float rate, *, Generator? generator=None) -> Tensor",
    tags=[torch.Tag.nondeterministic_seeded],
)
_LIBRARY.impl("survivors", lambda x, rate, generator=None: torch.zeros_like(x), "CompositeImplicitAutograd")
SURVIVORS: Callable[[Tensor, float], Tensor] = torch.ops.anyorder.survivors.default
