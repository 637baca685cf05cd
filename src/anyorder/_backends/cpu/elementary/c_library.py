"""Calls to the C library, one lane at a time, for the few cases that vector arithmetic does not cover."""

from anyorder._backends.cpu.llvm import INT, POINTER, Module, Register, Type, Variable


def call_per_lane(name: str, *args: Register, attributes: str = "") -> Register:
    """`name` is that of the function on doubles. The loop over lanes is written once for each module."""
    function, type = args[0].function, args[0].type
    symbol = name if type.bits == 64 else f"{name}f"
    wrapper = f"each_{symbol}"
    if wrapper not in function.module.functions:
        _define_loop(function.module, wrapper, symbol, type.times(1), len(args), attributes)
    slots = [function.stack(type) for _ in args]
    for slot, arg in zip(slots, args, strict=True):
        slot.store(arg)
    function.call(wrapper, [type.lanes, *slots])
    return slots[0].load(type)


def with_library_lanes(chosen: Register, value: Register, name: str, *args: Register) -> Register:
    """Only the chosen lanes change, so that no result depends on its neighbours."""
    result = Variable(value)
    with value.function.when(chosen.any()):
        result.set(chosen.select(call_per_lane(name, *args, attributes="cold"), value))
    return result.get()


def _define_loop(module: Module, name: str, symbol: str, scalar: Type, arity: int, attributes: str) -> None:
    """The results replace the first argument."""
    function = module.function(name, [INT, *[POINTER] * arity], f"noinline {attributes}")
    count, *arrays = function.parameters
    # A call by name needs a linker's table, for which llvmlite's memory manager keeps no room, and aborts.
    module.declarations[symbol] = f"declare {scalar} @{symbol}({', '.join([str(scalar)] * arity)})"
    module.globals.append(f"@{symbol}_address = internal global ptr @{symbol}")
    callee = function.address_of(f"{symbol}_address").load(POINTER)
    size = scalar.bits // 8
    with function.loop(0, count * size, size) as offset:
        result = function.call(callee, [(array + offset).load(scalar) for array in arrays], scalar)
        (arrays[0] + offset).store(result)
