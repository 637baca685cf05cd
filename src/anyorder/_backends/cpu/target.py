"""The processor that code is generated for, and the step from LLVM assembly to machine code."""

import ctypes
import functools
import os
import threading
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from anyorder._backends.cpu import disk_cache
from anyorder._backends.cpu.llvm import Module

# llvmlite has one global context, which two threads must not use at once.
_LOCK = threading.RLock()
# Machine code can be dropped on any thread at any moment, so it waits here until the lock is next held.
_dropped: deque[Any] = deque()
# The code is already vectorised and fused, so a few quick passes do all that the full pipeline would.
_PASSES = ("always_inliner", "sroa", "simplify_cfg")
_MACHINE = {"opt": 2, "reloc": "pic", "codemodel": "small", "jit": True}

# Windows grows a stack a page at a time, so a function with a larger frame first calls this, with the size in
# rax. The system's own lies too far away for a direct call, and the loader has no room for a linker's table.
_STACK_PROBE = """
.text
__chkstk:
    leaq 8(%rsp), %r10
    movq %r10, %r11
    subq %rax, %r11
1:  subq $4096, %r10
    cmpq %r11, %r10
    cmovbq %r11, %r10
    cmpb $0, (%r10)
    cmpq %r11, %r10
    ja 1b
    retq
"""


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bits: int
    registers: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_windows(self) -> bool:
        return "-windows" in self.triple

    @property
    def jit_triple(self) -> str:
        """The JIT cannot load COFF, the format of Windows. ELF leaves the calling convention as it is."""
        return f"{self.triple}-elf" if self.is_windows else self.triple

    @property
    def has_avx512(self) -> bool:
        return self.is_x86 and self.vector_bits == 512

    @property
    def has_fma(self) -> bool:
        return self.is_arm or self.vector_bits > 128

    def emit_object(self, module: Module) -> bytes:
        """Works for any target, not only this machine."""
        bits = self.vector_bits
        attributes = f'attributes #0 = {{ "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}" }}'
        probe = "".join(f'module asm "{line}"\n' for line in _STACK_PROBE.splitlines()) * self.is_windows
        text = f"{probe}{module}\n{attributes}"
        toolchain = (llvmlite.__version__, llvm.llvm_version_info, _PASSES, _MACHINE)
        return disk_cache.cached(f"{toolchain}\n{self}\n{text}", lambda: self._compile(text))

    def _compile(self, text: str) -> bytes:
        with _LOCK:
            machine = _machine(self)
            with llvm.create_context() as context, llvm.parse_assembly(text, context) as ir:
                ir.triple, ir.data_layout = self.jit_triple, str(machine.target_data)
                ir.verify()
                _tidy(ir, machine)
                return bytes(machine.emit_object(ir))


class MachineCode:
    """A module loaded into this process. Its addresses are good for as long as this object lives."""

    def __init__(self, target: Target, module: Module) -> None:
        code = target.emit_object(module)
        with _LOCK:
            while _dropped:
                _dropped.popleft().close()
            # The engine owns, and later frees, the machine that it is given. llvmlite's own memory manager
            # keeps code and constants together, as the small code model needs.
            self._engine = llvm.create_mcjit_compiler(
                llvm.parse_assembly(""), _new_machine(target), use_lmm=True
            )
            weakref.finalize(self, _dropped.append, self._engine).atexit = False
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            if module.links:
                table = ctypes.c_void_p * len(module.links)
                table.from_address(self._engine.get_global_value_address("links"))[:] = [*module.links]

    def address(self, name: str) -> int:
        with _LOCK:
            return int(self._engine.get_function_address(name))


@functools.cache
def host() -> Target:
    _initialize()
    features = llvm.get_host_cpu_features()
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    if all(features.get(f"avx512{part}") for part in ("f", "dq", "vl", "bw")):
        bits, registers = 512, 32
    elif features.get("avx2") and features.get("fma"):
        bits, registers = 256, 16
    else:
        bits, registers = 128, 16 if triple.startswith("x86_64") else 32
    return Target(triple, cpu, features.flatten(), bits, registers)


def narrowed(bits: int) -> Target:
    """This machine, held to narrower vectors and to the instructions that go with them."""
    full = host()
    if bits >= full.vector_bits:
        return full
    return Target(full.triple, "x86-64-v3" if bits == 256 else "x86-64-v2", "", bits, 16)


def current_target() -> Target:
    """This machine, unless the environment variable ANYORDER_VECTOR_BITS asks for narrower vectors."""
    bits = os.environ.get("ANYORDER_VECTOR_BITS") or "512"
    if bits not in ("128", "256", "512"):
        raise ValueError(f"ANYORDER_VECTOR_BITS must be 128, 256 or 512, got {bits!r}")
    return narrowed(int(bits))


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


def _new_machine(target: Target) -> Any:
    _initialize()
    return llvm.Target.from_triple(target.jit_triple).create_target_machine(
        cpu=target.cpu, features=target.features, **_MACHINE
    )


_machine = functools.cache(_new_machine)


def _tidy(ir: Any, machine: Any) -> None:
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes = llvm.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(ir, builder)
