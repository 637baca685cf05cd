"""Ops on complex tensors, restated as ops on their parts. These run once, on stand-ins."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._lowering.axes import broadcasting
from anyorder._lowering.complex import pairs
from anyorder._lowering.complex.pairs import Pair
from anyorder._lowering.complex.parts import JOIN, ON_EACH_PART
from anyorder._lowering.operators import PART, with_history
from anyorder._lowering.refusal import OUTSIDE_THE_STEP, Unfusable
from anyorder._lowering.rows import Site
from anyorder._lowering.table import DECOMPOSITIONS, RULES, entry_for, rule
from anyorder._lowering.tape import mapped

aten = torch.ops.aten

# Each takes the op, the dtype of its result's parts, and its arguments.
_FORMULAS: dict[str, Callable[..., Any]] = {}
_MAKE_COMPLEX = (aten.polar.default, aten.view_as_complex.default, JOIN)
# Of our decompositions, only these are known to hold for complex numbers too.
_GENERAL_MODULES = ("creation", "cumulative", "indexing", "movement")
_GENERAL_OPS = ("linear", "addmm", "baddbmm", "addmv", "bilinear", "rand", "randn", "rand_like", "randn_like")
_MOST_MULTIPLIED = 64


@rule("complex.default", "part", axes=broadcasting, costly=True)
def never_in_a_body(site: Site) -> None:
    """A join is taken apart wherever it is read, unless that is by an op that runs before the launch."""
    raise site.refuse("on complex numbers")


def formula_for(op: Any, args: Sequence[Any], kwargs: dict[str, Any], name: str) -> Callable[..., Any] | None:
    """What stands for the op, or None if it goes the way of any other."""
    flat = [x for arg in (*args, *kwargs.values()) for x in (arg if type(arg) in (list, tuple) else [arg])]
    if op in ON_EACH_PART or op is PART or not (op in _MAKE_COMPLEX or any(map(_is_complex, flat))):
        return None
    if op in (aten.uniform.default, aten.normal_functional.default):
        return functools.partial(_drawn, op)
    formula, own = entry_for(_FORMULAS, op), entry_for(DECOMPOSITIONS, op)
    if formula is not None:
        expected = op(*args, **kwargs)  # PyTorch checks the arguments, and promotes the dtypes.
        return functools.partial(_restated, formula, op, expected)
    packet = op.overloadpacket.__name__
    if own is None:
        is_known = entry_for(RULES, op) is None or op is aten.lift_fresh_copy.default
    else:
        is_known = own.__module__.endswith(_GENERAL_MODULES) or packet in _GENERAL_OPS
    if not is_known:
        raise Unfusable(f"calls {name} on complex numbers, which is not fused", OUTSIDE_THE_STEP)
    return None


def _is_complex(x: Any) -> bool:
    if isinstance(x, (Tensor, torch.dtype)):
        return (x.dtype if isinstance(x, Tensor) else x).is_complex
    return isinstance(x, complex)


def _restated(formula: Callable[..., Any], op: Any, expected: Tensor, *args: Any, **kwargs: Any) -> Any:
    dtype = expected.dtype
    if not (dtype.is_complex or dtype.is_floating_point):
        dtype = torch.result_type(*args[:2]) if len(args) > 1 else args[0].dtype
    result = formula(op, dtype.to_real(), *args, **kwargs)
    if isinstance(result, Pair):
        return torch.complex(*[part.expand(expected.shape) for part in (result.real, result.imag)])
    return result if result is NotImplemented else _as(result, expected.dtype)


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Not by `to`, which may be the very op that is being decomposed."""
    return x if x.dtype is dtype else _torch.TO_COPY.default(x, dtype=dtype)


def _pair(x: Tensor | complex, dtype: torch.dtype) -> Pair:
    if isinstance(x, Tensor):
        whole = Pair(PART(x, 0), PART(x, 1)) if x.is_complex() else Pair(x)
        return whole.each(lambda part: _as(part, dtype))
    # A real number may stand for one that is given at launch, so Python must not compute with it.
    parts = [x.real, x.imag] if isinstance(x, complex) else [x]
    return Pair(*[torch.ones((), dtype=dtype) * part for part in parts])


def _drawn(op: Any, x: Tensor, first: float = 0, second: float = 1, **options: Any) -> Tensor:
    """PyTorch fills the pairs as one real tensor. The parts of a normal number share its variance."""
    blank = torch.zeros_like(PART(x, 0).unsqueeze(-1).expand(*x.shape, 2))
    pairs = op(blank, first, second if op is aten.uniform.default else second / math.sqrt(2), **options)
    return torch.complex(*pairs.unbind(-1))


def _elementwise(names: str, formula: Callable[..., Any]) -> None:
    def restate(op: Any, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
        return formula(*[_pair(x, dtype) for x in (*args, *kwargs.values())])

    _FORMULAS.update(dict.fromkeys(names.split(), restate))


def _scaled(z: Pair, factor: Pair | None) -> Pair:
    return z if factor is None else z * factor


def _equal(a: Pair, b: Pair) -> Tensor:
    return (a.real == b.real) & (a.imag == b.imag)


for _names, _on_pairs in {
    "add": lambda a, b, alpha=None: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=None: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=None: b - _scaled(a, alpha),
    "addcmul": lambda x, a, b, value=None: x + _scaled(a * b, value),
    "addcdiv": lambda x, a, b, value=None: x + _scaled(a / b, value),
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "mul": operator.mul,
    "div.Tensor div.Scalar": operator.truediv,
    "neg": operator.neg,
    "reciprocal": lambda z: pairs.one_like(z) / z,
    "conj _conj conj_physical _conj_physical": Pair.conj,
    "real": lambda z: z.real.clone(),
    "imag": lambda z: z.imag.clone(),
    "view_as_real": lambda z: torch.stack([z.real, z.imag], -1),
    "view_as_complex": lambda x: Pair(*x.real.unbind(-1)),
    # PyTorch's derivative is by the result's magnitude, and so is zero at a size of zero.
    "polar": lambda size, phase: pairs.polar(with_history(size.real, size.real.abs()), phase.real),
    "abs": pairs.magnitude,
    "sgn": pairs.direction,
    "rsqrt": lambda z: pairs.one_like(z) / pairs.sqrt(z),
    "sin": lambda z: pairs.sinh(z.turned(1)).turned(-1),
    "cos": lambda z: pairs.cosh(z.turned(1)),
    "tan": lambda z: pairs.tanh(z.turned(1)).turned(-1),
    "eq": _equal,
    "ne": lambda a, b: ~_equal(a, b),
    "isnan": lambda z: z.real.isnan() | z.imag.isnan(),
    "isinf": lambda z: z.real.isinf() | z.imag.isinf(),
}.items():
    _elementwise(_names, _on_pairs)  # type: ignore[arg-type]
for _name in ("angle", "exp", "expm1", "log", "log1p", "sqrt", "sinh", "cosh", "tanh", "sigmoid"):
    _elementwise(_name, getattr(pairs, _name))


def _linear_in(names: str, *positions: int) -> None:
    """Ops that do the same to both parts of these arguments."""

    def restate(op: Any, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Pair:
        def on(name: str) -> Tensor:
            def part(x: Any) -> Any:
                if isinstance(x, Tensor):
                    return getattr(_pair(x, dtype), name)
                return mapped(x, Tensor, part) if isinstance(x, (list, tuple)) else getattr(x, name)

            result: Tensor = op(*[part(x) if at in positions else x for at, x in enumerate(args)], **kwargs)
            return result

        if any(p.name == "dtype" and p.kwarg_only for p in _torch.schema_of(op).arguments):
            kwargs["dtype"] = dtype
        return Pair(on("real"), on("imag"))

    _FORMULAS.update(dict.fromkeys(names.split(), restate))


_linear_in("sum mean cumsum cat flip gather.default embedding", 0)
_linear_in("full.default", 1)
_linear_in("fill.Scalar", 0, 1)
_linear_in("where.self", 1, 2)
_linear_in("masked_fill", 0, 2)
_linear_in("scatter.src scatter.value scatter_add.default", 0, 3)


def _formula(*names: str) -> Callable[[Callable[..., Any]], None]:
    return lambda formula: _FORMULAS.update(dict.fromkeys(names, formula))


@_formula("complex.default")
def _join(op: Any, dtype: torch.dtype, real: Tensor, imag: Tensor) -> Any:
    return NotImplemented if real.shape == imag.shape else Pair(real, imag)


@_formula("full_like")
def _full_like(op: Any, real: torch.dtype, x: Tensor, number: complex, **options: Any) -> Any:
    dtype, like = options.get("dtype") or x.dtype, _pair(x, real).real
    if not dtype.is_complex:
        return torch.full_like(like, number.real, dtype=dtype)
    return Pair(torch.full_like(like, number.real), torch.full_like(like, number.imag))


@_formula("_to_copy")
def _converted(op: Any, real: torch.dtype, x: Tensor, **options: Any) -> Any:
    dtype, z = options.get("dtype") or x.dtype, _pair(x, real)
    return z if dtype.is_complex else ~z.is_zero() if dtype is torch.bool else z.real.clone()


@_formula("matmul", "mm", "bmm", "mv", "dot", "linear")
def _product(op: Any, dtype: torch.dtype, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Pair:
    product = _pair(a, dtype).product(_pair(b, dtype), op)
    return product if bias is None else product + _pair(bias, dtype)


@_formula("pow")
def _power(op: Any, dtype: torch.dtype, base: Any, exponent: Any) -> Pair:
    z = _pair(base, dtype)
    if not isinstance(exponent, Tensor):
        if exponent in range(-_MOST_MULTIPLIED, _MOST_MULTIPLIED + 1):
            return pairs.whole_power(z, int(exponent.real))
        if exponent == 0.5:
            return pairs.sqrt(z)
    return pairs.power(z, _pair(exponent, dtype))


@_formula("linalg_vector_norm")
def _norm(op: Any, real: torch.dtype, x: Tensor, *args: Any, **options: Any) -> Any:
    return op(pairs.magnitude(_pair(x, real)), *args)


@_formula("recur")
def _recur(op: Any, dtype: torch.dtype, *args: Any) -> Any:
    """The IR's op is real, so this takes the kernel that doubles spans."""
    return op.decompose(*args)
