"""Penalties on the gradient of a critic with respect to its input."""

import math
import warnings
from collections.abc import Callable, Sequence
from numbers import Real

import torch
from torch import Tensor

from anyorder._functional.options import from_numpy
from anyorder._functional.penalty_audit import audited_gradients, collecting_suspects
from anyorder._torch import transforms_active

Critic = Callable[..., Tensor]


def gradient_penalty(
    critic: Critic,
    real: Tensor | Sequence[Tensor],
    fake: Tensor | Sequence[Tensor],
    *,
    batch_dim: int = 0,
    target: float = 1.0,
    one_sided: bool = False,
    generator: torch.Generator | None = None,
) -> Tensor:
    """WGAN-GP's term: the mean over samples of (‖∇critic(x)‖ − target)², at x = ε·real + (1 − ε)·fake.

    Args:
        critic: Called once, as `critic(x)`, or as `critic(*xs)` for tuples. Its scores may have any shape,
            and are summed. It must not mix samples, as batch norm does.
        real: A floating-point tensor, or a tuple of them. The tensors of a tuple share one ε per sample, and
            one norm. It is detached.
        fake: Shaped like `real`. It is detached, so no gradient reaches the network that made it.
        batch_dim: The axis of samples in every tensor. For (T, B, F) beside (B, F), give -2.
        target: The norm that is not penalised.
        one_sided: Penalise only norms above `target`.
        generator: The source of ε, which is uniform on [0, 1).

    Returns:
        A scalar, in float32 at least. It has a graph unless gradients are disabled. Where a sample's gradient
        is zero, so are the derivatives of its norm.

    Raises:
        RuntimeError: If the critic is compiled, or calls an op whose backward cannot be differentiated.
    """
    batch_dim, target = from_numpy(batch_dim), from_numpy(target)
    reals, fakes = _samples("real", real, batch_dim), _samples("fake", fake, batch_dim)
    _check_alike(reals, fakes)
    if not isinstance(target, Real | Tensor):
        raise TypeError(f"target must be a number, but got {type(target).__name__}.")
    if not 0 <= target < math.inf:
        raise ValueError(f"target is a norm, so it must be finite and not negative, but got {target}.")
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator or None, but got {type(generator).__name__}.")

    gradients = _gradient_rows(critic, _mix(reals, fakes, batch_dim, generator), batch_dim)
    if target == 0:
        # Without the root, the curvature at a zero gradient is right too.
        return gradients.square().sum(1).mean()
    excess = _row_norms(gradients) - target
    return (excess.relu() if one_sided else excess).square().mean()


def r1_penalty(critic: Critic, real: Tensor | Sequence[Tensor], *, batch_dim: int = 0) -> Tensor:
    """The mean over samples of ‖∇critic(real)‖², with no factor of ½.

    The arguments, the result and the errors are those of `gradient_penalty`.
    """
    batch_dim = from_numpy(batch_dim)
    return _gradient_rows(critic, _samples("real", real, batch_dim), batch_dim).square().sum(1).mean()


def _samples(name: str, data: Tensor | Sequence[Tensor], batch_dim: int) -> list[Tensor]:
    """The argument's tensors, checked and detached."""
    if not isinstance(batch_dim, int) or isinstance(batch_dim, bool):
        raise TypeError(f"batch_dim must be an int, but got {type(batch_dim).__name__}.")
    tensors = list(data) if isinstance(data, tuple | list) else [data]
    if not tensors:
        raise ValueError(f"{name} must hold at least one tensor, but is empty.")
    checked = []
    for index, tensor in enumerate(tensors):
        label = name if tensor is data else f"{name}[{index}]"
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{label} must be a tensor, but got {type(tensor).__name__}.")
        if not tensor.is_floating_point():
            raise TypeError(
                f"{label} must have a floating-point dtype, but got {tensor.dtype}. "
                "Let the critic close over labels and lengths."
            )
        if not -tensor.dim() <= batch_dim < tensor.dim():
            raise ValueError(
                f"batch_dim={batch_dim} is not an axis of {label}, of shape {tuple(tensor.shape)}."
            )
        if tensor.numel() == 0:
            raise ValueError(f"{label} must not be empty, but has shape {tuple(tensor.shape)}.")
        checked.append(tensor.detach())
    sizes = [tensor.shape[batch_dim] for tensor in checked]
    if len(set(sizes)) > 1:
        raise ValueError(
            f"The tensors of {name} must have one size along batch_dim={batch_dim}, but have {sizes}."
        )
    return checked


def _check_alike(reals: list[Tensor], fakes: list[Tensor]) -> None:
    """Dtypes may differ: under autocast, a generator's output is narrower than the data."""
    expected, actual = (", ".join(f"{tuple(x.shape)} on {x.device}" for x in xs) for xs in (reals, fakes))
    if expected != actual:
        raise ValueError(f"fake must match real, which is {expected}, but got {actual}.")


def _mix(
    reals: list[Tensor], fakes: list[Tensor], batch_dim: int, generator: torch.Generator | None
) -> list[Tensor]:
    first = reals[0]
    device = first.device if generator is None else generator.device
    shares = torch.rand(first.shape[batch_dim], generator=generator, dtype=first.dtype, device=device)
    mixed = []
    for real, fake in zip(reals, fakes, strict=True):
        shape = [1] * real.dim()
        shape[batch_dim] = -1
        dtype = torch.promote_types(real.dtype, fake.dtype)
        mixed.append(torch.lerp(fake.to(dtype), real.to(dtype), shares.to(real.device, dtype).view(shape)))
    return mixed


def _gradient_rows(critic: Critic, points: list[Tensor], batch_dim: int) -> Tensor:
    """The critic's gradient at the points, as one row for each sample."""
    if not callable(critic):
        raise TypeError(f"critic must be callable, but got {type(critic).__name__}.")

    def total_score(points: list[Tensor]) -> Tensor:
        # The copies let a critic work in place.
        score = critic(*(point.clone() for point in points))
        if not isinstance(score, Tensor):
            raise TypeError(f"critic must return one tensor of scores, but returned {type(score).__name__}.")
        return score.sum()

    if torch.compiler.is_compiling():
        # Inside a compiled training step, the critic would be compiled along with it.
        gradients = torch.compiler.disable(_differentiate)(total_score, points)
    elif transforms_active():
        # A transform of our own, since tensors cannot be made leaves inside one.
        gradients = torch.func.vjp(lambda xs: _differentiate(total_score, xs, is_transformed=True), points)[0]
    else:
        gradients = _differentiate(total_score, points)
    rows = torch.cat([g.movedim(batch_dim, 0).reshape(g.shape[batch_dim], -1) for g in gradients], dim=1)
    return rows.to(torch.promote_types(rows.dtype, torch.float32))


def _differentiate(
    total_score: Callable[[list[Tensor]], Tensor], points: list[Tensor], is_transformed: bool = False
) -> list[Tensor]:
    wants_graph = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        if not is_transformed:
            points = [(point.clone() if point.is_inference() else point).requires_grad_() for point in points]
        with collecting_suspects(wants_graph, sees_weights=not is_transformed) as suspects:
            score = total_score(points)
        gradients: Sequence[Tensor | None] = [None] * len(points)
        if score.requires_grad and wants_graph:
            gradients = audited_gradients(score, points, suspects, sees_weights=not is_transformed)
        elif score.requires_grad:
            gradients = torch.autograd.grad(score, points, allow_unused=True)
    if all(gradient is None for gradient in gradients):
        warnings.warn(
            "No gradient flows from the critic's score to its input, so the penalty is a constant. "
            "Does the critic detach its input, or run under no_grad?",
            stacklevel=4,
        )
    return [torch.zeros_like(x) if g is None else g for x, g in zip(points, gradients, strict=True)]


def _row_norms(rows: Tensor) -> Tensor:
    """Euclidean norms whose derivatives, of every order, are zero at a zero row."""
    # Scaled rows neither underflow nor overflow when squared. The norm is the same for any constant scale.
    scale = rows.detach().abs().amax(dim=1)
    is_zero = scale == 0
    squares = (rows / scale.masked_fill(is_zero, 1).unsqueeze(1)).square().sum(1)
    return squares.masked_fill(is_zero, 1).sqrt() * scale
