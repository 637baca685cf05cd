"""The manual's list of fused ops: written from a whole run, and read back by the tests."""

import re
import textwrap

import torch

_SECTIONS = {
    "torch": "",
    "torch.nn.functional": "nn.functional.",
    "torch.linalg": "linalg.",
    "torch.special": "special.",
    "torch.fft": "fft.",
}
_HEAD = """\
# Fused ops

These ops are fused in [a step](cells.md), as functions, as methods and operators, and in place on a tensor
that the step has computed. So are the modules made of them, and indexing. A star marks an op that is fused
for only some of its arguments. A step with any other op is still right: it runs as the plain loop, and a
warning names the op.

`make op-database` writes this page from PyTorch's own database of ops and sample inputs. Each sample runs
inside a step, with the batch on several axes, on ties, zeros and infinities, on other dtypes and in place.
Values, dtypes, errors, and derivatives to second order are compared with those of the op itself.

| PyTorch {version} | |
|---|--:|
| entries in the database | {entries} |
| fused | {fused} |
| fused and differentiable | {differentiable} |
| fused calls compared | {calls:,} |
| wrong | {wrong} |

Ops that draw random numbers have no one right result, so other tests check their distributions.
Results may differ from PyTorch's in these ways:

- Where PyTorch's value or derivative is not finite, the derivatives that follow from it may be other ones.
- `sort`, `argsort`, `topk` and `kthvalue` keep equal elements in their order. PyTorch leaves that open.
- `var_mean`, `std_mean`, layer and group norm, `interpolate`, `polygamma`, transposed convolution and
  attention may treat an infinity otherwise, giving NaN or not. C leaves open which integer it is cast to.
- In a matrix product or convolution, a term that overflows beside an infinity may give NaN or not. In PyTorch
  that depends on the processor too.
- Attention is compared with PyTorch's `MATH` backend. At scores near 1e9, its derivatives round otherwise.
- Of several NaNs in a window, max pooling may give the index of another.
- At zero times the logarithm of a negative number, every derivative of `xlogy` and `xlog1py` is zero.
- No NaN counts as negative in `signbit` and `copysign`.
"""


def page_for(outcomes):
    fused = [each for each in outcomes if each.is_fused]
    head = _HEAD.format(
        version=torch.__version__.split("+")[0],
        entries=len(outcomes),
        fused=len(fused),
        differentiable=sum(each.is_differentiable for each in fused),
        calls=sum(each.compared for each in outcomes),
        wrong=sum(bool(each.faults) for each in outcomes),
    )
    partial = {each.op for each in outcomes if each.refusals}
    ops, sections = sorted({each.op for each in fused}), []
    for title, prefix in _SECTIONS.items():
        own = [op for op in ops if re.fullmatch(re.escape(prefix) + r"[^_\W]\w*(?<!_backward)", op)]
        words = ", ".join(f"`{op.removeprefix(prefix)}`" + "\\*" * (op in partial) for op in own)
        sections += [f"\n## {title}\n\n{textwrap.fill(words, 120)}\n"] if own else []
    return head + "".join(sections)


def ops_on(page):
    """The database's name for each op that the page lists."""
    sections = [section.split("\n", 1) for section in page.split("\n## ")[1:]]
    return [_SECTIONS[title] + name for title, text in sections for name in re.findall(r"`(\w+)`", text)]
