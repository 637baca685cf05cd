"""Large products run in the half precision that the plain loop would use, at every order."""

import pytest
import torch
from support.bodies import derivatives
from torch.fx.experimental.proxy_tensor import make_fx

import anyorder
from anyorder._backends.triton import kernel, library, stepwise
from anyorder._backends.triton.toolchain import toolchain_for
from anyorder._ir.ops import Op

WIDTH = 6


@pytest.fixture
def products(monkeypatch, fresh_kernels):
    """The op and dtype of each of PyTorch's products from here on, but the guard's. All count as large."""
    found, factors, check = set(), library._factors, kernel.check_against_eager

    def watched(node, *args):
        first, second = factors(node, *args)
        found.add((node.op, second.dtype))
        return first, second

    def check_unseen(*args):
        with monkeypatch.context() as patch:
            patch.setattr(library, "_factors", factors)
            check(*args)

    monkeypatch.setattr(library, "_factors", watched)
    monkeypatch.setattr(kernel, "check_against_eager", check_unseen)
    monkeypatch.setattr(library, "_LEAST_HALF_PRODUCT", 1)
    monkeypatch.setattr(stepwise, "_LEAST_HALF_MATRIX", 1)
    return found


def plain(step, h, xs):
    for x in xs:
        h, _ = step(h, x)
    return h, None


def recurrence(run, is_state_exact=False):
    def function(operands):
        xs, w_input, w_state = operands

        def step(h, x):
            driven = x @ w_input
            with torch.autocast(h.device.type, enabled=False) if is_state_exact else torch.enable_grad():
                return torch.tanh(driven + h @ w_state).float(), None

        return [run(step, torch.zeros_like(xs[0]), xs)[0]]

    return function


def operands_on(device):
    return [torch.randn(shape, device=device) / 3 for shape in [(5, 2, WIDTH), *[(WIDTH, WIDTH)] * 2]]


def under_autocast(function, device, dtype):
    """Only the forward is, as PyTorch advises."""
    return torch.autocast(device.type, dtype)(function)


def assert_near(found, expected, dtype):
    for got, want in zip(found, expected, strict=True):
        assert (got - want).norm() <= 8 * torch.finfo(dtype).eps * want.norm()


def both_in(dtype):
    return {(Op.MATMUL, dtype), (Op.OUTER, dtype)}


@pytest.mark.parametrize(("dtype", "is_wide"), [(torch.bfloat16, True), (torch.float16, False)], ids=str)
def test_a_scan_under_autocast(dtype, is_wide, device, products, request):
    if is_wide:
        request.getfixturevalue("small_chip")
    operands = operands_on(device)
    with anyorder.backend("triton"):
        found = derivatives(under_autocast(recurrence(anyorder.scan), device, dtype), operands, 2)
    assert products == both_in(dtype)
    assert_near(found, derivatives(recurrence(plain), operands, 2), dtype)


def test_a_traced_graph_remembers_it(device, products):
    operands = operands_on(device)
    function = under_autocast(recurrence(anyorder.scan), device, torch.bfloat16)
    graph = make_fx(function, tracing_mode="fake")(operands)
    with anyorder.backend("triton"):
        found = derivatives(graph, operands, 1)
    assert products == both_in(torch.bfloat16)
    assert_near(found, derivatives(recurrence(plain), operands, 1), torch.bfloat16)


def test_a_step_that_wants_one_product_in_float32_gets_all_in_it(device, products, small_chip):
    operands = operands_on(device)
    with anyorder.backend("triton"):
        found = derivatives(
            under_autocast(recurrence(anyorder.scan, True), device, torch.float16), operands, 1
        )
    assert products == both_in(torch.float32)
    assert_near(found, derivatives(recurrence(plain), operands, 1), torch.float32)


def test_small_products_stay_in_float32(device, products, monkeypatch):
    monkeypatch.setattr(library, "_LEAST_HALF_PRODUCT", 5 * 2 * WIDTH * WIDTH + 1)
    with anyorder.backend("triton"):
        derivatives(under_autocast(recurrence(anyorder.scan), device, torch.float16), operands_on(device), 1)
    assert products == both_in(torch.float32)


@pytest.mark.parametrize("how", ["autocast", "module", "native", "float32"])
def test_a_layer(how, device, products):
    stock, x = torch.nn.RNN(WIDTH, WIDTH), torch.randn(3, 2, WIDTH, requires_grad=True)
    stored = torch.bfloat16 if how == "module" else torch.float32
    layer = anyorder.nn.RNN(WIDTH, WIDTH, device=device, dtype=stored)
    layer.load_state_dict(stock.state_dict())

    def slopes(layer, y):
        return torch.autograd.grad(y.float().sin().sum(), list(layer.parameters()), create_graph=True)

    with (
        anyorder.backend("native" if how == "native" else "triton"),
        torch.autocast(device.type, torch.bfloat16, enabled=how in ("autocast", "native")),
    ):
        y = layer(x.to(device, stored))[0]
    with anyorder.backend("triton"):
        found = slopes(layer, y)
    (dtype,) = {dtype for _, dtype in products}
    assert products == both_in(dtype) and (dtype is torch.float32) == (how == "float32")
    assert_near([slope.cpu() for slope in found], slopes(stock, stock(x)[0]), dtype)


def test_the_guard_judges_the_kernels_in_float32(device, products, small_chip, monkeypatch):
    """In bfloat16 it would reject this kernel."""
    monkeypatch.setattr(
        "anyorder._backends.triton.compile_kernel",
        lambda schedule, device: kernel.TritonKernel(schedule, device, toolchain_for(device), guarded=True),
    )
    with anyorder.backend("triton"):
        under_autocast(recurrence(anyorder.scan), device, torch.bfloat16)(operands_on(device))
    assert products == {(Op.MATMUL, torch.bfloat16)}
