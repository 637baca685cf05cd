"""The vectorised elementary functions against higher precision, on every instruction set this machine has."""

import contextlib
import ctypes
import functools
import itertools
import math

import mpmath
import numpy as np
import pytest
import torch

from anyorder._backends.cpu.elementary import FUNCTIONS
from anyorder._backends.cpu.llvm import INT, POINTER, Module, Type
from anyorder._backends.cpu.target import MachineCode, Target, narrowed
from anyorder._ir.ops import Op

TARGETS = {target.vector_bits: target for target in map(narrowed, (512, 256, 128))}
SCALARS = {np.float32: "float", np.float64: "double"}
MAX_LANES = 16

# The bound that each function's docstring states, the function in mpmath, and the same in PyTorch.
SPECS = {
    Op.EXP: (1.5, mpmath.exp, torch.exp),
    Op.EXPM1: (2.5, mpmath.expm1, torch.expm1),
    Op.LOG: (1.5, mpmath.log, torch.log),
    Op.LOG1P: (2, mpmath.log1p, torch.log1p),
    Op.TANH: (3, mpmath.tanh, torch.tanh),
    Op.SIGMOID: (2.5, mpmath.sigmoid, torch.sigmoid),
    Op.SIN: (2.5, mpmath.sin, torch.sin),
    Op.COS: (2.5, mpmath.cos, torch.cos),
    Op.ERF: (2, mpmath.erf, torch.erf),
    Op.ERFC: (4, mpmath.erfc, torch.erfc),
    Op.ATAN: (2.5, mpmath.atan, torch.atan),
    Op.FLOOR: (0, mpmath.floor, torch.floor),
    Op.POW: (1, mpmath.power, torch.pow),
    Op.FMOD: (0, math.fmod, torch.fmod),
}
BINARY = (Op.POW, Op.FMOD)

every_op = pytest.mark.parametrize("op", FUNCTIONS, ids=lambda op: op.value)
every_dtype = pytest.mark.parametrize("dtype", SCALARS)
every_target = pytest.mark.parametrize("bits", TARGETS)


def write_module(target, type):
    """One function for each op, which maps it over arrays."""
    module = Module()
    for op, emit in FUNCTIONS.items():
        function = module.function(f"map_{op.value}", [INT, *[POINTER] * (3 if op in BINARY else 2)])
        size, out, *arrays = function.parameters
        with function.loop(0, size, type.lanes * type.bits // 8) as offset:
            (out + offset).store(emit(target, *[(array + offset).load(type) for array in arrays]))
    return module


@functools.cache
def compiled(bits, type):
    return MachineCode(TARGETS[bits], write_module(TARGETS[bits], type))


@contextlib.contextmanager
def flushing_to_zero():
    """Sets flush-to-zero alone: `torch.set_flush_denormal` would also read subnormal inputs as zero."""
    module = Module()
    for name, change in (("on", lambda word: word | 0x8000), ("off", lambda word: word & ~0x8000)):
        function = module.function(name, [])
        slot = function.stack(Type("i32"))
        function.call("llvm.x86.sse.stmxcsr", [slot])
        slot.store(change(slot.load(Type("i32"))))
        function.call("llvm.x86.sse.ldmxcsr", [slot])
    code = MachineCode(narrowed(128), module)
    ctypes.CFUNCTYPE(None)(code.address("on"))()
    try:
        yield
    finally:
        ctypes.CFUNCTYPE(None)(code.address("off"))()


def run(op, args, bits, lanes=None):
    dtype, count = args[0].dtype, len(args[0])
    code = compiled(bits, Type(SCALARS[dtype.type], lanes or bits // (8 * dtype.itemsize)))
    padded = [np.pad(arg, (0, -count % MAX_LANES)) for arg in args]
    out = np.empty_like(padded[0])
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (1 + len(args)))
    signature(code.address(f"map_{op.value}"))(out.nbytes, *[array.ctypes.data for array in (out, *padded)])
    return out[:count]


def with_neighbours(points, dtype):
    points = np.asarray(points, dtype)
    return np.concatenate([points, np.nextafter(points, dtype(np.inf)), np.nextafter(points, dtype(-np.inf))])


def samples(op, dtype, count):
    """Every magnitude, the busy range near zero, and the points where a method changes or cancels."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    lowest, highest = math.log(info.smallest_subnormal), math.log(info.max)
    any_size = np.exp(rng.uniform(lowest, highest, count))
    if op is Op.POW:
        x = np.concatenate([any_size, rng.uniform(0.5, 2, count), 1 + rng.normal(0, 1e-4, count)]).astype(
            dtype
        )
        x = x[x != 1]
        y = (rng.uniform(lowest - 2, highest + 2, len(x)) / np.log(x.astype(np.float64))).astype(dtype)
        plain = np.exp(rng.normal(0, 1, len(x)) * rng.choice([0.3, 3, 15], len(x))).astype(dtype)
        x = np.concatenate([x, plain])
        y = np.concatenate([y, (rng.uniform(-17, 17, len(y)) * rng.choice([0.1, 1], len(y))).astype(dtype)])
        return np.concatenate([x, -x[::4]]), np.concatenate([y, np.round(y[::4])])
    if op is Op.FMOD:
        y = np.concatenate([any_size, rng.normal(0, 1, count)]).astype(dtype)
        y = y[np.abs(y) < info.max / 2.0**61]
        multiples = y * np.round(2 ** rng.uniform(0, 60, len(y))) * rng.choice([-1, 1], len(y))
        x = np.concatenate([with_neighbours(multiples, dtype), rng.permutation(y)])
        return x, np.tile(y, 4)
    parts = [
        any_size,
        rng.uniform(0, 1.2, count),
        rng.uniform(0, 7, count),
        np.exp(rng.uniform(-40, 4, count)),
    ]
    if op in (Op.SIN, Op.COS):
        turns = np.round(np.exp(rng.uniform(0, 19, count // 3)))
        parts += [with_neighbours([2**18, 1e8, *(turns * (math.pi / 2))], dtype), rng.uniform(0, 2e8, count)]
        parts += [rng.uniform(0, 2**18, count)]
    elif op in (Op.LOG, Op.LOG1P):
        parts += [with_neighbours([info.tiny, 0.5**0.5, 1, 2**0.5], dtype), 1 - parts[-1]]
    else:
        edges = [1, highest, -lowest, -math.log(info.tiny), *(np.arange(1, 60) * math.log(2) / 4)]
        parts += [with_neighbours(edges, dtype), rng.uniform(0, 2 - lowest, count), rng.uniform(0, 28, count)]
    x = np.concatenate(parts).astype(dtype)
    x = np.concatenate([x, -x])
    return (x[x > {Op.LOG: 0, Op.LOG1P: -1}.get(op, -np.inf)],)


@functools.cache
def truth(op, dtype):
    """Arguments, the correctly rounded results, and what that rounding left out, in ulps."""
    _, in_mpmath, in_torch = SPECS[op]
    if dtype is np.float32:
        args = samples(op, dtype, 50_000)
        exact = in_torch(*[torch.from_numpy(arg).double() for arg in args]).numpy()
    else:
        args = samples(op, dtype, 600)
        # The limit spares mpmath.
        limit = 1e3 if op in (Op.EXP, Op.EXPM1, Op.TANH, Op.SIGMOID, Op.ERF, Op.ERFC) else np.inf
        with mpmath.workprec(90):
            exact = np.array([in_mpmath(*point) for point in np.clip(args, -limit, limit).T.tolist()])
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = exact.astype(dtype)
        return args, rounded, ((exact - rounded) / ulp(rounded)).astype(np.float64)


def ulp(x):
    """Infinity has the spacing of the largest numbers."""
    return np.spacing(np.minimum(np.abs(x), np.finfo(x.dtype).max * x.dtype.type(0.75))).astype(np.float64)


def assert_within_bound(op, dtype, got, where=slice(None)):
    args, rounded, rest = truth(op, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        errors = np.abs((got.astype(np.float64) - rounded) / ulp(rounded) - rest)
    errors = np.where(np.isinf(got) & (got == rounded), 0, errors)[where]
    worst = np.argmax(errors)  # A NaN counts as the largest.
    assert errors[worst] <= SPECS[op][0], f"{errors[worst]} ulp at {[arg[where][worst] for arg in args]}"


@every_target
@every_dtype
@every_op
def test_error_is_within_the_stated_bound(op, dtype, bits):
    assert_within_bound(op, dtype, run(op, truth(op, dtype)[0], bits))


@every_target
def test_tanh_has_the_last_bit_that_its_slope_needs_near_one(bits):
    x = np.linspace(2, 10, 20_000, dtype=np.float32)
    errors = np.abs(run(Op.TANH, [x], bits) - np.tanh(x.astype(np.float64)))
    assert errors.max() <= 0.6 * np.spacing(np.float32(0.9))


@pytest.mark.skipif(not narrowed(128).is_x86, reason="sets an x86 control register")
@every_target
@every_dtype
def test_flush_to_zero_changes_only_subnormal_results(dtype, bits):
    cases = {op: truth(op, dtype) for op in FUNCTIONS}
    with flushing_to_zero():
        results = {op: run(op, args, bits) for op, (args, _, _) in cases.items()}
    tiny = np.finfo(dtype).tiny
    assert not ((results[Op.EXP] > 0) & (results[Op.EXP] < tiny)).any()
    for op, got in results.items():
        may_flush = np.abs(cases[op][1]) <= tiny
        assert_within_bound(op, dtype, got, where=~(may_flush & (got == 0)))


@every_target
@every_dtype
def test_every_lane_count_gives_the_same_bits(dtype, bits):
    for op in FUNCTIONS:
        args = [arg[:: len(arg) // 1000] for arg in truth(op, dtype)[0]]
        for lanes in (1, 2, 4, 8):
            if lanes * np.finfo(dtype).bits < bits:
                np.testing.assert_array_equal(
                    run(op, args, bits, lanes), run(op, args, bits), f"{op} {lanes}"
                )


def assert_same_with_signs(got, expected):
    np.testing.assert_allclose(got, expected, rtol=4 * np.finfo(got.dtype).eps)
    np.testing.assert_array_equal(np.signbit(got)[got == 0], np.signbit(expected)[got == 0])


@every_target
@every_dtype
@pytest.mark.parametrize("op", [op for op in FUNCTIONS if op not in BINARY], ids=lambda op: op.value)
def test_special_values(op, dtype, bits):
    info = np.finfo(dtype)
    x = np.array([0, np.inf, np.nan, 1, 2, info.max, info.tiny, info.tiny / 64], dtype)
    x = np.concatenate([x, -x])
    assert_same_with_signs(
        run(op, [x], bits), SPECS[op][2](torch.from_numpy(x).double()).numpy().astype(dtype)
    )


@every_target
@every_dtype
@pytest.mark.parametrize(("op", "in_numpy"), [(Op.POW, np.power), (Op.FMOD, np.fmod)])
def test_special_pairs(op, in_numpy, dtype, bits):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, 0.5, 1, 2, 2.5, 3, 2**23 + 1, 2**24, info.max, np.inf, np.nan]
    x, y = np.array(list(itertools.product([*sizes, *np.negative(sizes)], repeat=2)), dtype).T
    with np.errstate(all="ignore"):
        expected = in_numpy(x.astype(np.longdouble), y.astype(np.longdouble)).astype(dtype)
    assert_same_with_signs(run(op, [x, y], bits), expected)


@every_target
@every_dtype
def test_values_that_users_expect_to_be_exact(dtype, bits):
    cases = [(Op.EXP, 0, 1), (Op.COS, 0, 1), (Op.LOG, 1, 0), (Op.SIGMOID, 0, 0.5), (Op.SIGMOID, 50, 1)]
    cases += [
        (Op.TANH, 25, 1),
        (Op.ERF, 7, 1),
        (Op.ERFC, 0, 1),
        (Op.ERFC, -7, 2),
        (Op.EXPM1, -50, -1),
        (Op.POW, -3, 3, -27),
        (Op.POW, 4, 0.5, 2),
    ]
    for op, *args, expected in cases:
        assert run(op, [np.array([arg], dtype) for arg in args], bits) == expected, op


@every_target
@every_dtype
def test_saturating_functions_stay_in_range(dtype, bits):
    x = np.linspace(0, 45, 500_000, dtype=dtype)
    for op in (Op.TANH, Op.SIGMOID, Op.ERF):
        assert run(op, [x], bits).max() == 1, op
    np.testing.assert_array_equal(run(Op.TANH, [-x], bits), -run(Op.TANH, [x], bits))


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-darwin"])
@pytest.mark.parametrize("type", [Type("float", 4), Type("double", 2), Type("float", 1)], ids=str)
def test_compiles_for_aarch64(triple, type):
    target = Target(triple, "generic", "+neon", 128, 32)
    code = target.emit_object(write_module(target, type))
    assert all(f"map_{op.value}".encode() in code for op in FUNCTIONS)
