"""`torch.func` and `torch.autograd.functional` on the layers, against the same transforms of the loop."""

import pytest
import torch
from support.layer_loops import KINDS, as_state, loop, make_layer, random_state, stock_step, weights_of
from support.nesting import assert_close, fused, leaves, score
from torch.autograd import functional
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, stack_module_state, vjp, vmap

import anyorder
from anyorder import nn

STEPS, BATCH, INPUT, HIDDEN, COPIES = 3, 2, 2, 3, 4


def small(kind):
    return make_layer(kind, input_size=INPUT, hidden_size=HIDDEN)


def copies(tensor):
    return torch.randn(COPIES, *tensor.shape, dtype=tensor.dtype)


def scalar(f):
    return lambda *arguments: score(f(*arguments))


def of_vector(f, w, x, s):
    """`f` as a function from one vector to one vector, and that first vector."""
    parts = leaves([w, x, s])

    def g(vector):
        pieces = [p.view_as(t) for p, t in zip(vector.split([t.numel() for t in parts]), parts, strict=True)]
        weights = dict(zip(w, pieces, strict=False))
        return torch.cat(
            [y.flatten() for y in leaves(f(weights, pieces[len(w)], as_state(pieces[len(w) + 1 :])))]
        )

    return g, torch.cat([t.flatten() for t in parts])


def nested(*transforms):
    """Applies them innermost first, to a function of three numbers that move every argument."""

    def run(f, w, x, s):
        g, vector = of_vector(f, w, x, s)
        directions = torch.randn(3, len(vector), dtype=vector.dtype) / 4

        def h(t):
            return score(g(vector + t @ directions))

        for transform in transforms:
            h = transform(h)
        return h(torch.zeros(3, dtype=vector.dtype))

    return run


def vjp_of_all(f, w, x, s):
    outputs, pull = vjp(f, w, x, s)
    return pull(outputs)


def vectorized(function, **options):
    def run(f, w, x, s):
        g, vector = of_vector(f, w, x, s)
        return function(scalar(g) if function is functional.hessian else g, vector, vectorize=True, **options)

    return run


def stacked(w):
    return {name: copies(weight) / 2 for name, weight in w.items()}


# Each takes f(weights, input, state) and its arguments.
COMMON = {
    "grad": lambda f, *a: grad(scalar(f), (0, 1, 2))(*a),
    "vjp": vjp_of_all,
    "jvp": lambda f, *a: jvp(f, a, a),
    "jacrev": lambda f, *a: jacrev(f, (0, 1, 2))(*a),
    "jacfwd": lambda f, *a: jacfwd(f, (0, 1, 2))(*a),
    "hessian": nested(hessian),
    "vmap inputs": lambda f, w, x, s: vmap(f, (None, 2, None))(w, copies(x).movedim(0, 2), s),
    "vmap states": lambda f, w, x, s: vmap(f, (None, None, 0))(
        w, x, as_state([copies(m) for m in leaves(s)])
    ),
    "vmap weights": lambda f, w, x, s: vmap(f, (0, None, None))(stacked(w), x, s),
    "per-sample gradients": lambda f, w, x, s: vmap(grad(scalar(f)), (None, 0, None))(w, copies(x), s),
    "vectorized jacobian": vectorized(functional.jacobian),
}
NESTED = {
    "jacrev jacrev": nested(jacrev, jacrev),
    "jacrev of jacfwd": nested(jacfwd, jacrev),
    "jacfwd jacfwd": nested(jacfwd, jacfwd),
    "third, mixed": nested(jacfwd, jacrev, jacfwd),
    "third, forward": nested(jacfwd, jacfwd, jacfwd),
    "grad of an ensemble": lambda f, w, x, s: grad(scalar(vmap(f, (0, None, None))))(stacked(w), x, s),
    "vmap vmap grad": lambda f, w, x, s: vmap(vmap(grad(scalar(f)), (None, 0, None)), (0, None, None))(
        stacked(w), copies(x), s
    ),
    "vectorized forward jacobian": vectorized(functional.jacobian, strategy="forward-mode"),
    "vectorized hessian": vectorized(functional.hessian),
    "vectorized forward hessian": vectorized(functional.hessian, outer_jacobian_strategy="forward-mode"),
}


def assert_transforms_agree(transform, f, oracle, weights, x, state):
    arguments = (
        {name: weight.detach() for name, weight in weights.items()},
        x,
        as_state([member.detach() for member in leaves(state)]),
    )
    torch.manual_seed(1)
    actual = fused(transform, f, *arguments)
    torch.manual_seed(1)
    assert_close(actual, transform(oracle, *arguments))


@pytest.mark.parametrize(
    ("kind", "name"),
    [(k, n) for k in KINDS for n in COMMON] + [(k, n) for k in ("LSTM", "SRU") for n in NESTED],
)
def test_layers(kind, name):
    layer = small(kind)
    assert_transforms_agree(
        {**COMMON, **NESTED}[name],
        lambda w, x, s: functional_call(layer, w, (x, s)),
        lambda w, x, s: loop(layer, w, x, s),
        weights_of(layer),
        torch.randn(STEPS, BATCH, INPUT, dtype=torch.float64),
        random_state(layer, BATCH),
    )


@pytest.mark.parametrize("name", [*COMMON, "jacfwd jacfwd"])
def test_a_cell(name):
    cell = nn.GRUCell(INPUT, HIDDEN, dtype=torch.float64)
    assert_transforms_agree(
        {**COMMON, **NESTED}[name],
        lambda w, x, h: functional_call(cell, w, (x, h)),
        lambda w, x, h: stock_step("GRU", w, x, h)[0],
        weights_of(cell),
        *[torch.randn(BATCH, width, dtype=torch.float64) for width in (INPUT, HIDDEN)],
    )


def test_per_sample_gradients_of_ragged_rows_are_one_launch_each_way():
    layer, lengths = small("GRU"), torch.tensor([3, 1, 2, 3])
    weights, samples = weights_of(layer), torch.randn(COPIES, STEPS, INPUT, dtype=torch.float64)

    def loss(weights, x, length):
        return functional_call(layer, weights, x, {"lengths": length})[0].square().sum()

    report = anyorder.explain(vmap(grad(loss), (None, 0, 0)), weights, samples, lengths)
    assert [(launch.backend, launch.order) for launch in report.launches] == [("cpu", 0), ("cpu", 1)]
    for row, length in enumerate(lengths):
        y, _ = loop(layer, weights, samples[row, :length, None])
        expected = torch.autograd.grad(y.square().sum(), leaves(weights))
        assert_close([gradient[row] for gradient in report.result.values()], expected)


@pytest.mark.parametrize("kind", ["LSTM", "SRU"])
def test_an_ensemble_is_one_launch(kind):
    members, x = [small(kind) for _ in range(COPIES)], torch.randn(STEPS, BATCH, INPUT, dtype=torch.float64)
    report = anyorder.explain(
        vmap(lambda state: functional_call(members[0], state, x)[0]), stack_module_state(members)
    )
    assert [launch.backend for launch in report.launches] == ["cpu"]
    assert_close(report.result, torch.stack([loop(member, weights_of(member), x)[0] for member in members]))
