"""Per-sample gradients for Opacus, which users get with no import and no registration.

Opacus's module hooks assume one tensor in and one tensor out. They would fail on a pair of states or on
packed input, miss the gradient of the final state, and draw fresh dropout masks. So a layer keeps those hooks
to itself, and calls them on a stand-in for each scan that it runs. Opacus still does all the bookkeeping.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from anyorder._functional.equations import Named, run_equations
from anyorder.nn._equations import Step, Tensors

Hook = Callable[..., Any]
# (weights, the rows to run or None for all) -> the final states, then the outputs
_RunRows = Callable[[Named, Tensor | None], Tensors]


class OpacusAware(nn.Module):
    """A module that runs its equations through `_active_opacus()` whenever that is not None."""

    _opacus: "OpacusHooks | None" = None

    def register_forward_hook(self, hook: Hook, **options: Any) -> RemovableHandle:
        if _opacus_owner(hook) is None:
            return super().register_forward_hook(hook, **options)
        return _add(self._opacus_hooks().forward, hook)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        if _opacus_owner(hook) is None:
            return super().register_full_backward_hook(hook, prepend)
        return _add(self._opacus_hooks().backward, hook)

    def _opacus_hooks(self) -> "OpacusHooks":
        # Opacus has just left its fallback here, which nothing will call and which cannot be pickled.
        vars(self).pop("ft_compute_sample_grad", None)
        if self._opacus is None:
            self._opacus = OpacusHooks()
        return self._opacus

    def _active_opacus(self) -> "OpacusHooks | None":
        hooks = self._opacus
        return hooks if hooks is not None and self.training and hooks.are_enabled() else None


class OpacusHooks:
    """Opacus's hooks on one module, and versions of `run_equations` and `apply_equations` that call them."""

    def __init__(self) -> None:
        self.forward: OrderedDict[int, Hook] = OrderedDict()
        self.backward: OrderedDict[int, Hook] = OrderedDict()
        # They last from call to call, since Opacus compares the batch sizes of a module's calls.
        self._stand_ins: dict[Tensors, _StandIn] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Once Opacus has removed its hooks, a copy or a pickle of the module keeps no trace of this class.
        if not self.forward:
            return type(None), ()
        return OpacusHooks, (), {"forward": self.forward, "backward": self.backward}

    def are_enabled(self) -> bool:
        return any(_opacus_owner(hook).hooks_enabled for hook in self.forward.values())

    def apply_equations(
        self, step: Step, state: Tensors | None, inputs: Tensors, weights: Named, **options: Any
    ) -> Tensors:
        return self.run_equations(step, state, tuple(x.unsqueeze(0) for x in inputs), weights, **options)[0]

    def run_equations(
        self, step: Step, state: Tensors | None, inputs: Tensors, weights: Named, **options: Any
    ) -> tuple[Tensors, Tensors]:
        live, reset, reset_state = (options.pop(name, None) for name in ("live", "reset", "reset_state"))
        device = inputs[0].device.type
        autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))

        def run_rows(weights: Named, rows: Tensor | None) -> Tensors:
            with autocast:
                final, outputs = run_equations(
                    step,
                    _take(state, 0, rows),
                    _take(inputs, 1, rows),
                    weights,
                    live=_take(live, 1, rows),
                    reset=_take(reset, 1, rows),
                    reset_state=_take(reset_state, 0, rows),
                    **options,
                )
            return (*final, *outputs)

        results = run_rows(weights, None)
        trained = _trained(weights)
        if trained and torch.is_grad_enabled():
            stand_in = self._stand_ins.setdefault(tuple(trained.values()), _StandIn(trained))
            batch = inputs[0].shape[1]
            per_sample = partial(_per_sample_gradients, run_rows, weights, list(trained), batch)
            results = _Tap.apply(partial(self._report, stand_in, per_sample), *results)  # type: ignore[no-untyped-call]
            # Opacus counts calls, so this comes after all that can fail. It reads the batch on either axis.
            for hook in self.forward.values():
                hook(stand_in, (torch.empty(batch, batch, 0),), None)
        count = len(options["state_shapes"])
        return results[:count], results[count:]

    def _report(self, stand_in: "_StandIn", per_sample: Callable[..., Tensors], cotangents: Tensors) -> None:
        if not self.are_enabled():
            return
        if torch.is_grad_enabled():
            raise RuntimeError(
                "Opacus's per-sample gradients cannot follow a backward with create_graph=True. For those "
                "of a gradient penalty, use torch.func.vmap with Opacus's grad_sample_mode='no_op'"
            )
        # Opacus scales the gradient that it is shown so as to undo a mean over the batch. We show it a 1.
        stand_in.per_sample = lambda scale: per_sample([cotangent * scale for cotangent in cotangents])
        try:
            for hook in self.backward.values():
                hook(stand_in, None, (torch.ones(1, 1),))
        finally:
            del stand_in.per_sample


class _StandIn(nn.Module):
    """What Opacus takes for a layer: the trained weights of one scan."""

    per_sample: Callable[[float], Tensors]

    def __init__(self, weights: dict[str, nn.Parameter]) -> None:
        super().__init__()
        for name, weight in weights.items():
            self.register_parameter(name, weight)

    def ft_compute_sample_grad(self, parameters: Sequence[Tensor], _: Tensor, scale: Tensor) -> list[Tensor]:
        """Opacus calls this for a class that it does not know. It lists a tied weight only once."""
        totals: dict[Tensor, Tensor] = {}
        weights = [weight for _, weight in self.named_parameters(remove_duplicate=False)]
        for weight, gradient in zip(weights, self.per_sample(scale.item()), strict=True):
            totals[weight] = totals[weight] + gradient if weight in totals else gradient
        return [totals[parameter] for parameter in parameters]


class _Tap(torch.autograd.Function):
    """The identity, whose backward shows all its cotangents at once to a function."""

    @staticmethod
    def forward(ctx: Any, show: Callable[[Tensors], None], *results: Tensor) -> Tensors:
        ctx.show = show
        return tuple(result.clone() for result in results)  # Views could not be changed in place.

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        ctx.show(cotangents)
        return (None, *cotangents)


def _per_sample_gradients(
    run_rows: _RunRows, weights: Named, names: list[str], batch: int, cotangents: Sequence[Tensor]
) -> Tensors:
    """A (batch, ...) gradient for each named weight. `vmap` makes one launch of all the rows."""
    trained: list[Any] = [weights[name] for name in names]
    if batch == 0:  # Poisson sampling draws empty batches, which `vmap` refuses.
        return tuple(weight.new_zeros(0, *weight.shape) for weight in trained)

    def of_row(row: Tensor) -> Any:
        pull_back = torch.func.vjp(
            lambda *own: run_rows({**weights, **dict(zip(names, own, strict=True))}, row), *trained
        )[1]
        # States are (B, width) and outputs (T, B, width).
        return pull_back(tuple(_take(cotangent, -2, row) for cotangent in cotangents))

    return tuple(torch.func.vmap(of_row)(torch.arange(batch, device=trained[0].device).unsqueeze(1)))


def _trained(weights: Named) -> dict[str, nn.Parameter]:
    trained = {}
    for name, weight in weights.items():
        if weight is not None and weight.requires_grad:
            if not isinstance(weight, nn.Parameter):
                raise NotImplementedError(
                    f"{name}: under Opacus, expected a plain parameter, got a tensor computed from others"
                )
            trained[name] = weight
    return trained


def _take(value: Any, axis: int, rows: Tensor | None) -> Any:
    """Some rows of a tensor or of each of several."""
    if value is None or rows is None:
        return value
    if isinstance(value, Tensor):
        return value.movedim(axis, 0)[rows].movedim(0, axis)
    return tuple(_take(member, axis, rows) for member in value)


def _opacus_owner(hook: Hook) -> Any:
    """The Opacus object whose method the hook is, or None."""
    owner = getattr(hook.func if isinstance(hook, partial) else hook, "__self__", None)
    return owner if any(base.__module__.startswith("opacus.") for base in type(owner).__mro__) else None


def _add(hooks: OrderedDict[int, Hook], hook: Hook) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle
