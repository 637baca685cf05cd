"""Autograd inside a step: Functions with a backward of their own, and gradients that the step takes."""
