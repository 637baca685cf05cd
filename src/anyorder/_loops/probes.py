"""Tells a user who takes a gradient at one step's output that it has not come through the later steps."""

import warnings
import weakref
from collections.abc import Sequence

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from anyorder._lowering.refusal import Place
from anyorder._torch import count_of_hooks, will_execute


def watch_for_probes(outputs: Sequence[Tensor], stacked: Tensor, place: Place) -> None:
    """One op cut the outputs from `stacked`, so a hook on the first runs when a gradient reaches any."""
    if not outputs[0].requires_grad:
        return
    references, launch = list(map(weakref.ref, outputs)), stacked.grad_fn

    def check(_: Tensor | None) -> None:
        alive = [(step, output) for step, each in enumerate(references) if (output := each()) is not None]
        is_probed = any(output.retains_grad or count_of_hooks(output) > (step == 0) for step, output in alive)
        if is_probed or will_execute(launch) is False:
            warnings.warn(
                f"anyorder: a gradient is taken with respect to an output of the fused loop at {place}. It "
                "leaves out what the loop computed from that output. For all of it, run the loop unfused.",
                stacklevel=1,
            )

    outputs[0].register_hook(unserializable_hook(check))
