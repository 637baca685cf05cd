"""Complex arithmetic and functions on real tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Pair:
    """A real number has no imaginary part, which spares the products with zero."""

    real: Tensor
    imaginary: Tensor | None = None

    @property
    def imag(self) -> Tensor:
        return torch.zeros_like(self.real) if self.imaginary is None else self.imaginary

    def each(self, function: Callable[[Tensor], Tensor]) -> Pair:
        return Pair(function(self.real), None if self.imaginary is None else function(self.imaginary))

    def product(self, other: Pair, times: Callable[[Tensor, Tensor], Tensor]) -> Pair:
        if other.imaginary is None:
            return self.each(lambda part: times(part, other.real))
        if self.imaginary is None:
            return other.each(lambda part: times(self.real, part))
        return Pair(
            times(self.real, other.real) - times(self.imag, other.imag),
            times(self.real, other.imag) + times(self.imag, other.real),
        )

    def conj(self) -> Pair:
        return Pair(self.real, -self.imag)

    def turned(self, quarters: int) -> Pair:
        """Times i, or times -i."""
        return Pair(-self.imag, self.real) if quarters == 1 else Pair(self.imag, -self.real)

    def is_zero(self) -> Tensor:
        return (self.real == 0) & (self.imag == 0)

    def unless(self, condition: Tensor, number: float | Tensor) -> Pair:
        """A real number in its place where the condition holds."""
        return Pair(torch.where(condition, number, self.real), torch.where(condition, 0, self.imag))

    def __neg__(self) -> Pair:
        return self.each(torch.neg)

    def __add__(self, other: Pair) -> Pair:
        if self.imaginary is None or other.imaginary is None:
            return Pair(self.real + other.real, other.imaginary if self.imaginary is None else self.imaginary)
        return Pair(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Pair) -> Pair:
        return self + -other

    def __mul__(self, other: Pair) -> Pair:
        return self.product(other, torch.mul)

    def __truediv__(self, other: Pair) -> Pair:
        if other.imaginary is None:
            return self.each(lambda part: part / other.real)
        # The scale keeps the squares in range. It cancels, so no derivative needs it.
        scale = torch.maximum(other.real.abs(), other.imag.abs()).detach()
        unit = other.each(lambda part: part / scale)
        size = unit.real * other.real + unit.imag * other.imag
        return (self * unit.conj()).each(lambda part: part / size)


def one_like(z: Pair) -> Pair:
    return Pair(torch.ones_like(z.real))


def magnitude(z: Pair) -> Tensor:
    """Its derivatives at zero are zero, as PyTorch's are."""
    is_zero = z.is_zero()
    return torch.where(is_zero, 0, torch.hypot(torch.where(is_zero, 1, z.real), z.imag))


def angle(z: Pair) -> Tensor:
    return torch.atan2(z.imag, z.real)


def direction(z: Pair) -> Pair:
    safe = z.unless(z.is_zero(), 1)
    return (safe / Pair(magnitude(safe))).unless(z.is_zero(), 0)


def polar(size: Tensor, phase: Tensor) -> Pair:
    return Pair(size * phase.cos(), size * phase.sin())


def exp(z: Pair) -> Pair:
    return polar(z.real.exp(), z.imag)


def expm1(z: Pair) -> Pair:
    return Pair(z.real.expm1() * z.imag.cos() - 2 * (z.imag / 2).sin().square(), exp(z).imag)


def log(z: Pair) -> Pair:
    return Pair(torch.hypot(z.real, z.imag).log(), angle(z))


def log1p(z: Pair) -> Pair:
    is_far = z.real.abs() + z.imag.abs() > 0.5
    near, far = z.unless(is_far, 0), log(one_like(z) + z)
    size = (near.real * (2 + near.real) + near.imag.square()).log1p() / 2
    return Pair(torch.where(is_far, far.real, size), far.imag)


def sqrt(z: Pair) -> Pair:
    """The larger part is found first, so nothing cancels."""
    is_left, side = z.real < 0, torch.copysign(torch.ones_like(z.real), z.imag.detach())
    large = (torch.hypot(z.real, z.imag) / 2 + torch.where(is_left, -z.real, z.real) / 2).sqrt()
    small = z.imag / torch.where(large == 0, 1, 2 * large)
    return Pair(torch.where(is_left, side * small, large), torch.where(is_left, side * large, small))


def whole_power(z: Pair, exponent: int) -> Pair:
    if exponent < 0:
        return one_like(z) / whole_power(z, -exponent)
    if exponent < 2:
        return z if exponent else one_like(z)
    half = whole_power(z, exponent // 2)
    return half * half * z if exponent % 2 else half * half


def power(z: Pair, exponent: Pair) -> Pair:
    at_zero = torch.where(exponent.real > 0, 0, torch.where(exponent.is_zero(), 1, math.nan))
    return exp(exponent * log(z.unless(z.is_zero(), 1))).unless(z.is_zero(), at_zero.to(z.real.dtype))


def sinh(z: Pair) -> Pair:
    return Pair(z.real.sinh() * z.imag.cos(), z.real.cosh() * z.imag.sin())


def cosh(z: Pair) -> Pair:
    return Pair(z.real.cosh() * z.imag.cos(), z.real.sinh() * z.imag.sin())


def tanh(z: Pair) -> Pair:
    """From bounded functions only, so it cannot overflow."""
    t, sine, cosine = z.real.tanh(), z.imag.sin(), z.imag.cos()
    size = cosine.square() + (t * sine).square()
    return Pair(t / size, sine * cosine * (1 - t * t) / size)


def sigmoid(z: Pair) -> Pair:
    rising = Pair(z.real.sigmoid())
    return rising / (rising + polar((-z.real).sigmoid(), -z.imag))
