import os
import subprocess
import sys
import warnings

import pytest
import torch
from support.machine import forgetting_kernels

import anyorder
from anyorder.__main__ import main
from anyorder._bridge import choice


def test_importing_loads_no_compiler():
    heavy = ["llvmlite", "triton", "torch._dynamo", "tensorflow", "matplotlib"]
    script = f"import sys, anyorder; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_the_report_names_versions_and_backends(capsys):
    main()
    lines = {line[:16].strip(): line[16:] for line in capsys.readouterr().out.splitlines()}
    assert lines["anyorder"] == anyorder.__version__
    assert lines["torch"] == torch.__version__
    assert lines["backend cpu"] == lines["backend eager"] == "usable"
    assert "-bit vectors" in lines["processor"]


def test_a_forced_backend_holds_for_later_derivatives():
    layer, x = anyorder.nn.RNN(2, 3), torch.randn(4, 2, 2, requires_grad=True)
    with anyorder.backend("eager"):
        y = layer(x)[0]
    report = anyorder.explain(
        lambda: torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0].sum().backward()
    )
    assert [(launch.backend, launch.order) for launch in report.launches] == [
        ("eager", 1),
        ("eager", 2),
        ("eager", 1),
    ]
    assert anyorder.explain(layer, x).launches[0].backend == "cpu"


@pytest.fixture
def every_step_too_large(monkeypatch):
    monkeypatch.setattr(choice, "MOST_COMPILED_OPS", 1)
    with forgetting_kernels():
        yield


def test_a_step_with_no_kernel_warns_once_or_raises_when_forced(recwarn, every_step_too_large):
    layer, x = anyorder.nn.RNN(2, 3).requires_grad_(False), torch.randn(4, 2, 2)
    reports = [anyorder.explain(layer, x) for _ in range(2)]
    assert [warning.category for warning in recwarn] == [anyorder.FallbackWarning]
    assert os.path.samefile(recwarn[0].filename, __file__)
    assert all(
        "fell back because the step or its derivative has more than" in str(report) for report in reports
    )
    with anyorder.backend("cpu"), pytest.raises(RuntimeError, match="has more than"):
        layer(x)


@pytest.mark.parametrize("slow_path", ["the eager backend", "a plain Python loop"])
def test_a_filter_set_after_the_first_warning_is_honoured(slow_path, every_step_too_large):
    def run():
        if slow_path == "the eager backend":
            anyorder.nn.RNN(2, 3)(torch.randn(4, 2, 2))
        else:
            anyorder.scan(lambda h, _: (h + h.sum().item(), None), torch.zeros(2, 2), steps=2)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        run()
        warnings.simplefilter("always")
        run()
        warnings.filterwarnings("ignore", "something else")
        run()
    assert [slow_path in str(warning.message) for warning in caught] == [True]
    for _ in range(2):  # The suite's own filter is in force again.
        with pytest.raises(anyorder.FallbackWarning, match=slow_path):
            run()


def test_an_unknown_backend():
    with pytest.raises(ValueError, match="'eager', 'cpu', 'triton', 'native', got 'gpu'"):
        anyorder.backend("gpu")
