"""Which backend runs a scan, and what the user is told when the fast one cannot."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from anyorder._backends import forks
from anyorder._backends.eager import EagerKernel
from anyorder._backends.kernel import Extent, Kernel, Prepared, Unsupported
from anyorder._backends.warning import warn_once
from anyorder._bridge.explain import Launch, record
from anyorder._bridge.faults import fault_in_words, never_fails
from anyorder._bridge.settings import setting_for_backward_too
from anyorder._ir.limits import MOST_COMPILED_OPS
from anyorder._ir.scan import Scan
from anyorder._transforms.schedule import schedule

NATIVE = "native"
BACKENDS = ("eager", "cpu", "triton", NATIVE)
_USUAL = {"cpu": "cpu", "cuda": "triton"}

_forced: ContextVar[str | None] = ContextVar("forced_backend", default=None)


def backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Forces a backend within a `with` block, and for all later derivatives of what ran there.

    Args:
        name: "cpu" for generated vector code, "triton" for generated GPU kernels, or "eager" for PyTorch's
            operators. Under these three, RNN, GRU and LSTM are scans on every device, and what would fall
            back with a warning raises a RuntimeError. Or "native", which runs those layers as an accelerator
            does unasked: by PyTorch's own op for inference and plain training, and by scans for the rest.
            It forces nothing on any scan.
    """
    if name not in BACKENDS:
        raise ValueError(f"name must be one of {', '.join(map(repr, BACKENDS))}, got {name!r}")
    return setting_for_backward_too(_forced, name)


chosen_backend = _forced.get


def forced_backend() -> str | None:
    """For a scan."""
    name = _forced.get()
    return None if name == NATIVE else name


class Choice:
    """The kernel for one scan and device."""

    def __init__(self, scan: Scan, device: torch.device, forced: str | None) -> None:
        self._schedule = never_fails(schedule)(scan)
        self._forced = forced
        self.reason: str | None = None
        self.backend = forced or _USUAL.get(device.type, "")
        try:
            with forks.compiling:
                self.kernel = self._compile(device)
        except Unsupported as error:
            self.fall_back(str(error))
        except Exception as error:
            self.fall_back(f"the step {fault_in_words(error)}")

    def fall_back(self, reason: str) -> None:
        report_fallback(reason, "the eager backend", self._forced)
        self.kernel, self.backend, self.reason = EagerKernel(self._schedule), "eager", reason

    def run(self, operands: Sequence[Tensor | None], extent: Extent) -> list[Tensor]:
        if self.reason is not None:  # A choice is kept, and the warning filters may have changed since.
            report_fallback(self.reason, "the eager backend", self._forced)
        try:
            return self.kernel(operands, extent)
        except Unsupported as error:
            self.fall_back(str(error))
            return self.kernel(operands, extent)
        except Exception as error:  # A kernel may generate more code when it meets new sizes.
            if self.backend == "eager":
                raise
            reason = f"the step {fault_in_words(error)}"
        results = EagerKernel(self._schedule)(operands, extent)  # This raises if the operands are to blame.
        self.fall_back(reason)
        return results

    def prepared(self, operands: Sequence[Tensor | None], extent: Extent, rows_first: int) -> Prepared:
        """`run`, for operands with the strides of these, while PyTorch has this number of threads."""
        prepare: Callable[..., Prepared] | None = getattr(self.kernel, "prepared", None)
        try:
            if prepare is not None:
                return prepare(operands, extent, rows_first)
        except Unsupported as error:
            self.fall_back(str(error))
        except Exception as error:
            self.fall_back(f"the step {fault_in_words(error)}")
        return functools.partial(self.run, extent=extent)

    def _compile(self, device: torch.device) -> Kernel:
        if self.backend == "eager":
            return EagerKernel(self._schedule)
        if len(self._schedule.scan.nodes) > MOST_COMPILED_OPS:
            raise Unsupported(f"the step or its derivative has more than {MOST_COMPILED_OPS:,} ops")
        # Imported here, so that `import anyorder` loads neither LLVM nor Triton.
        if self.backend == "triton":
            from anyorder._backends import triton

            return triton.compile_kernel(self._schedule, device)
        if device.type != "cpu":
            raise Unsupported(f"there is no {self.backend or 'fused'} kernel for device '{device.type}'")
        try:
            from anyorder._backends import cpu
        except (ImportError, OSError) as error:
            raise Unsupported(f"llvmlite did not load ({error})") from error
        return cpu.compile_kernel(self._schedule)


# Far more kernels than one model uses, but few enough that a search over cells keeps its memory flat.
choose = functools.lru_cache(maxsize=512)(Choice)


def report_fallback(reason: str, substitute: str, forced: str | None) -> None:
    if forced is not None:
        raise RuntimeError(f"anyorder.backend({forced!r}) is forced, but it cannot run this scan: {reason}")
    warn_once(f"anyorder is using {substitute}, which is much slower than a fused kernel, because {reason}")


def report_plain_loop(reason: str) -> None:
    report_fallback(reason, "a plain Python loop", forced_backend())
    record(Launch("loop", 0, reason=reason))
