"""NumPy. An array from outside is passed as a read-only view, so NumPy itself stops any write to it."""

from __future__ import annotations

from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np

from anyorder._lowering.refusal import Unfusable
from anyorder._tracing.purity.errors import unknown_call
from anyorder._tracing.purity.inert import COMPUTING, NUMBER_OPERATORS, NUMPY_SCALARS, require_inert
from anyorder._tracing.purity.rules import (
    METHODS,
    PYTHON_FUNCTIONS,
    Args,
    Kwargs,
    allow,
    allow_from,
    allow_methods,
    computing,
    making,
    unchecked,
)

if TYPE_CHECKING:
    from anyorder._tracing.purity.watcher import Watcher

_SHARED = """
    all any argmax argmin argsort astype clip copy cumprod cumsum diagonal dot max mean min nonzero prod
    ravel repeat reshape round searchsorted sort squeeze std sum swapaxes take trace transpose var
"""
_FUNCTIONS = """
    allclose amax amin append arange argwhere around array array_equal array_split asanyarray asarray
    ascontiguousarray atleast_1d atleast_2d average bincount block broadcast_shapes broadcast_to
    column_stack concatenate convolve copyto count_nonzero cross delete diag diff digitize dtype einsum
    expand_dims eye fill_diagonal finfo flip full full_like geomspace hamming hanning hstack identity iinfo
    imag inner insert interp isclose isin isscalar issubdtype kron linspace logspace median meshgrid
    moveaxis nan_to_num ndim ones ones_like outer pad percentile polyval quantile real result_type roll shape
    sinc size split stack tensordot tile tri tril tril_indices triu triu_indices unique unravel_index vstack
    where zeros zeros_like
"""
_METHODS = """
    conj fill flatten item tolist view __abs__ __bool__ __complex__ __contains__ __float__ __format__
    __getitem__ __iadd__ __iand__ __ifloordiv__ __imatmul__ __imod__ __imul__ __index__ __int__ __invert__
    __ior__ __ipow__ __isub__ __itruediv__ __ixor__ __len__ __neg__ __pos__ __repr__ __setitem__ __str__
    __hash__ __round__ __trunc__ is_integer
"""
# In NumPy 2.2, these write to a read-only `out`.
_IGNORE_READ_ONLY = ("cumsum", "cumprod", "accumulate")


def _call(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    require_inert(watcher, function, (*args, *kwargs.values()), COMPUTING)
    originals: dict[int, tuple[Any, Any]] = {}

    def protect(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(protect, value))
        if not isinstance(value, np.ndarray) or watcher.owns_memory_of(value):
            return value
        view = value.view()
        view.flags.writeable = False
        originals[id(view)] = view, value
        return view

    args, kwargs = protect(args), {name: protect(value) for name, value in kwargs.items()}
    if function.__name__ in _IGNORE_READ_ONLY and originals.keys() - set(map(id, args[:1])):
        raise watcher.stores.refusal_to_change(np.empty(0), function.__name__)
    try:
        result = unchecked(watcher, function, args, kwargs)
    except ValueError as error:
        if not originals:
            raise
        if "read-only" in str(error) or "output array is not acceptable" in str(
            error
        ):  # The latter is `dot`.
            raise watcher.stores.refusal_to_change(np.empty(0), function.__name__) from None
        raise Unfusable(f"raises ValueError in NumPy's {function.__name__}") from error
    return originals[id(result)][1] if id(result) in originals else result


def _call_ufunc(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    if "(vectorized)" in args[0].__name__:  # It wraps a Python function.
        raise unknown_call(args[0])
    return _call(watcher, getattr(args[0], method.__name__), args[1:], kwargs)


def _iterate(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    require_inert(watcher, method, args, COMPUTING)
    return making(watcher, method, args, kwargs)


_CLASSES = {base for cls in NUMPY_SCALARS for base in cls.__mro__ if issubclass(base, np.generic)}
allow(computing, *NUMPY_SCALARS)
allow_from(np, _SHARED + _FUNCTIONS, _call)
for _function in [getattr(np, name, None) for name in _FUNCTIONS.split()]:
    if type(_function) is FunctionType:  # Such as `ones`, which would else be followed down to `empty`.
        PYTHON_FUNCTIONS[_function.__globals__["__name__"], _function.__qualname__] = _call
allow_from(np.linalg, "cholesky det eig eigh eigvals eigvalsh inv matrix_power norm pinv qr solve svd", _call)
allow_from(np.fft, "fft fftfreq fftshift ifft irfft rfft rfftfreq", _call)
allow_methods((np.ndarray, *_CLASSES), _SHARED + _METHODS + " ".join(NUMBER_OPERATORS), _call)
allow_methods((np.ndarray,), "__iter__", _iterate)
allow_methods((np.ufunc,), "__call__ reduce accumulate outer", _call_ufunc)
for _name in ("__eq__", "__ne__", "__hash__", "__repr__", "__str__"):
    METHODS[np.dtype, _name] = computing
