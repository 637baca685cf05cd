"""The checks of one order, and which of them one fault makes pointless."""

import math
from collections.abc import Iterator

from anyorder._check import behaviour, graph
from anyorder._check.differences import Outcome
from anyorder._check.probe import Probe, Run, norm
from anyorder._check.report import Fault, Finding, GradientReport, first_line
from anyorder._check.values import Diagnosis, compare, describe, judge


class Stage:
    """The checks of one order. `twin` is the probe in float64, and `lower` that of the order below."""

    def __init__(self, probe: Probe, twin: Probe | None, lower: Probe | None, report: GradientReport) -> None:
        self._probe, self._twin, self._lower, self._report = probe, twin, lower, report

    def check(self) -> bool:
        """Whether this backward is sound enough to be differentiated in turn."""
        probe = self._probe
        try:
            finite = [
                index for index, gradient in enumerate(probe.gradients) if math.isfinite(norm(gradient))
            ]
        except Exception as error:
            self._add(list(self._exceptions(error)))
            return False
        if self._twin is not None and not _has_finite_gradients(self._twin):
            self._twin = None
        if len(finite) < len(probe.values):
            self._add([*self._not_finite(finite), *self._wrong_values(finite)])
            return False
        unsound = [*behaviour.mutations(probe), *behaviour.second_backward(probe)]
        findings = [*unsound, *self._wrong_values(finite)]
        if all(finding.fault is not Fault.MUTATION for finding in unsound):
            findings += behaviour.strided_cotangents(probe)
        if probe.order == 1:
            right = [index for index in finite if all(probe.names[index] != each.name for each in findings)]
            findings += behaviour.forward_mode(self._twin or probe, right, self._report.notes)
        self._add(findings)
        return not unsound

    def next_twin(self, following: Probe) -> Probe | None:
        try:
            return self._twin and self._twin.next_order().like(following)
        except Exception:
            return None

    def _add(self, findings: list[Finding]) -> None:
        """A cotangent is named only for a fault that none of the user's own tensors shows."""
        names = self._report.names
        shown = {finding.fault for finding in findings if finding.name in names}
        self._report.findings += [each for each in findings if each.name in names or each.fault not in shown]

    def _wrong_values(self, indices: list[int]) -> Iterator[Finding]:
        probe, sharp = self._probe, self._twin or self._probe
        # float64 vouches for the user's own dtype only where the two give the same gradient.
        unlike_twin = probe.differing(probe.gradients, sharp.gradients)
        diagnose = Diagnosis(probe, self._lower)
        # A cut spoils every order above it, and saying so again would only mislead.
        cut = {finding.name for finding in self._report.findings if finding.fault is Fault.CUT}
        for index in (index for index in indices if probe.names[index] not in cut):
            verdict = judge(sharp, index)
            if verdict.outcome is not Outcome.DIFFERS and index in unlike_twin:
                own = judge(probe, index)
                verdict = own if own.outcome is Outcome.DIFFERS else verdict
            if verdict.only_here and graph.has_builtin_kinks(probe):
                self._report.notes.append(
                    f"At order {probe.order}, {probe.names[index]} is right nearby but not at this very "
                    "point, where an op such as abs or relu is on its kink."
                )
            elif verdict.outcome is Outcome.DIFFERS:
                yield diagnose(index, verdict)
                continue
            if probe.names[index] in self._report.names:
                status = "unresolved" if verdict.outcome is Outcome.UNRESOLVED else "ok"
                self._report.statuses[probe.names[index], probe.order] = status
        yield from self._changed_by_create_graph()

    def _changed_by_create_graph(self) -> Iterator[Finding]:
        """A backward may take another path when it is to be differentiated, and be wrong only there."""
        lower = self._lower
        if lower is None:
            return
        gradients = list(self._probe.outputs.values())
        for index in lower.differing(gradients, lower.gradients):
            verdict = compare(lower, index, gradients[index])
            if verdict.outcome is Outcome.DIFFERS:
                cause = "the backward takes another path when create_graph=True, and that path is wrong."
                yield Finding(Fault.WRONG_VALUE, lower.names[index], lower.order, describe(verdict), cause)

    def _not_finite(self, finite: list[int]) -> Iterator[Finding]:
        probe, source = self._probe, graph.source_of_nan(self._probe)
        cause = (
            f"the backward of {source or 'an op'} divides by zero, overflows or multiplies 0 by infinity, "
            "as sqrt, log and norms do at zero. torch.where does not shield the branch that it discards: "
            "make that branch's input safe."
        )
        for index, gradient in enumerate(probe.gradients):
            if index not in finite:
                detail = f"{int((~gradient.isfinite()).sum())} of {gradient.numel()} elements are not finite"
                yield Finding(Fault.NAN, probe.names[index], probe.order, detail, cause)

    def _exceptions(self, error: Exception) -> Iterator[Finding]:
        probe = self._probe
        if probe.order == 1:
            fault = Fault.RAISES
            cause = "an op has no backward, or its backward returns the wrong number or shapes of gradients."
        else:
            fault = Fault.NOT_DIFFERENTIABLE
            cause = (
                "the backward uses NumPy, in-place ops or a fused kernel that has no derivative of its own."
            )
        if "inplace operation" in str(error):
            cause = "a tensor that was saved for the backward is later changed in place."
        elif "use_reentrant" in str(error):
            cause = "reentrant checkpointing, which works only under .backward(). Pass use_reentrant=False."
        elif "scaled_dot_product" in str(error):
            cause = "PyTorch's fused attention. Run it under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
        # The lower backward may fail as soon as it is asked for a graph.
        names = (self._lower and _raising(self._lower, create_graph=True)) or _raising(probe)
        for name in names or probe.names:
            yield Finding(fault, name, probe.order, first_line(error), cause)


def _raising(probe: Probe, create_graph: bool = False) -> list[str]:
    """The variables whose gradient cannot be had even alone."""
    names = []
    for index, name in enumerate(probe.names):
        try:
            with probe.run() as run:
                Run([run.leaves[index]], run.call).backward(probe.fresh_cotangents(), create_graph)
        except Exception:
            names.append(name)
    return names


def _has_finite_gradients(probe: Probe) -> bool:
    try:
        return all(gradient.isfinite().all() for gradient in probe.gradients)
    except Exception:
        return False
