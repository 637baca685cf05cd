"""A step whose sizes or numbers change from call to call shares kernels, and still equals the plain loop."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.steps import assert_matches_loop, assert_same_derivatives, loop, randn
from torch.utils.checkpoint import checkpoint

import anyorder
from anyorder._lowering import program
from anyorder._lowering.sizes import padded

T, B, H = 3, 2, 4


@pytest.fixture
def scans(monkeypatch):
    """The scan of each launch. Each distinct one has kernels of its own."""
    program._assemble.cache_clear()
    launched = []
    for name in ("launch", "launch_padded"):
        way = getattr(program, name)
        monkeypatch.setattr(program, name, lambda scan, *x, way=way: launched.append(scan) or way(scan, *x))
    return launched


@pytest.fixture
def cheap_compiling(monkeypatch):
    monkeypatch.setattr(padded, "_WORK_TO_COMPILE_AN_OP", 300)
    monkeypatch.setattr(padded, "_SETTLED_LAUNCHES", 2)


class Clipped(torch.autograd.Function):
    """Its backward is not linear, and mixes along the last axis."""

    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return g / (1 + g.square().mean(-1, keepdim=True))


def scores(h, source):
    return (source @ h[:, :, None]).squeeze(2)


def energy_gradient(s):
    return torch.func.grad(lambda s: s.logsumexp(1).sum())(s)


# Each takes (B, n) scores. Several are infinite, or have an infinite slope, at the zeros that pad them.
ALONG_THE_LENGTH = {
    "softmax": lambda s: s.softmax(1),
    "log_softmax": lambda s: s.log_softmax(1),
    "logsumexp": lambda s: s.logsumexp(1),
    "mean of logs": lambda s: s.square().log().mean(1),
    "sum of roots": lambda s: s.abs().sqrt().sum(1),
    "reciprocals": lambda s: (s.sum(1, keepdim=True) / s).tanh(),
    "var": lambda s: s.var(1),
    "norm": lambda s: s.norm(dim=1),
    "layer_norm": lambda s: F.layer_norm(s, s.shape[1:]),
    "amax": lambda s: (-1 - s.abs()).amax(1),
    "amin": lambda s: (1 + s.abs()).amin(1),
    "amax of -inf": lambda s: (s - math.inf).amax(1).clamp_min(-1) + (s - math.inf).amax(1).exp(),
    "max": lambda s: (-1 - s.abs()).max(1).values,
    "argmin": lambda s: s.abs().argmin(1) * s.sum(1),
    "all": lambda s: (s != 0).all(1) * s.sum(1),
    "any": lambda s: (s == 0).any(1) + s.sum(1),
    "sort": lambda s: s.sort(1).values,
    "topk": lambda s: (-s.abs()).topk(3, 1).values,
    "cumsum": lambda s: s.cumsum(1),
    "cumprod": lambda s: s.tanh().cumprod(1),
    "flip": lambda s: s.flip(1) * s.tanh(),
    "roll": lambda s: s.roll(2, 1) * s.tanh(),
    "last": lambda s: s[:, -1] * s[:, 0],
    "differences": lambda s: (s[:, 1:] / s[:, :-1]).tanh(),
    "every other": lambda s: s[:, 1::2].square().log(),
    "halves": lambda s: s[:, s.shape[1] // 2 :].softmax(1),
    "sentinel": lambda s: torch.cat([s, s[:, :1].cos()], 1).softmax(1),
    "twice": lambda s: torch.cat([s, s.cos()], 1).softmax(1),
    "pad": lambda s: F.pad(s, (1, 2), value=0.5).softmax(1),
    "reflect": lambda s: F.pad(s[:, None], (2, 2), mode="reflect").softmax(2),
    "outer": lambda s: (s[:, :, None] * s[:, None]).softmax(2) @ s[:, :, None],
    "merged outside": lambda s: torch.stack([s, s.cos()], 2).flatten(1).softmax(1),
    "merged inside": lambda s: torch.stack([s, s.cos()], 1).flatten(1).softmax(1),
    "gather": lambda s: s.gather(1, (s > 0).long()).square().log(),
    "scatter_add": lambda s: s[:, :2].scatter_add(1, (s > 0).long(), s.cos()),
    "scatter": lambda s: s.scatter(1, s.argsort(1), s.cos()),
    "positions": lambda s: (s * torch.arange(s.shape[1])).sum(1) / s.shape[1] ** 0.5,
    "pool": lambda s: F.max_pool1d(s[:, None], 3, 1, 1) + F.avg_pool1d(s[:, None], 3, 1, 1),
    "own backward": lambda s: Clipped.apply(s),
    "inner gradient": energy_gradient,
    "mixes rows": lambda s: s - s.mean(),
}


@pytest.mark.parametrize("name", ALONG_THE_LENGTH)
def test_an_op_along_a_changing_axis(name, scans):
    for length in (11, 12, 14, 16, 10):
        source = randn(B, length, H)

        def step(h, x, source=source):
            y = ALONG_THE_LENGTH[name](scores(h, source))
            return (x + y.reshape(B, -1).mean(1, keepdim=True) + 0.5 * h).tanh(), y

        order = 0 if length < 16 and length > 10 else 2
        assert_matches_loop(step, randn(B, H), randn(T, B, H), [source], backend="eager", order=order)
    assert scans[-1] == scans[-2]


def attention(kind, length, dtype=torch.float64, rows=B):
    """The arguments of `assert_matches_loop`."""
    source, query, v = [randn(*shape, dtype=dtype) for shape in ((rows, length, H), (H, H), (H,))]
    taps = randn(H, 1, {"location": 5, "wide location": 27}.get(kind, 1), dtype=dtype)
    hidden = torch.arange(length) >= torch.randint(2, length + 1, (rows, 1))

    def step(state, x):
        h, weights = state
        if kind == "dot":
            energy = scores(h @ query, source)
        else:
            features = source + (h @ query)[:, None]
            if "location" in kind:
                features = features + F.conv1d(weights[:, None], taps, padding="same").mT
            energy = features.tanh() @ v
        weights = energy.masked_fill(hidden, -math.inf).softmax(1)
        return ((x + (weights[:, None] @ source)[:, 0]).tanh(), weights), weights

    start = randn(rows, H, dtype=dtype), randn(rows, length, dtype=dtype)
    return step, start, randn(T, rows, H, dtype=dtype), [source, query, v, taps]


@pytest.mark.parametrize(
    ("kind", "dtype", "order"),
    [
        ("dot", torch.float64, 3),
        ("additive", torch.float32, 1),
        ("location", torch.float64, 2),
        ("wide location", torch.float32, 1),
    ],
)
def test_attention_over_sources_of_changing_length(kind, dtype, order, scans):
    step, start, xs, _ = attention(kind, 23, dtype)
    with anyorder.backend("eager"):
        anyorder.scan(step, start, xs)
    for length in (24, 4, 5, 27, 32):  # Among them are a width, the number of taps, and all the room.
        (_, weights), ys = assert_matches_loop(*attention(kind, length, dtype), order=order)
        assert ys.is_contiguous()
        assert weights._base is None
    assert len(set(scans)) == 2


@pytest.mark.parametrize(
    "lengths",
    [
        range(11, 31),
        range(30, 10, -1),
        range(100, 500, 20),
        range(50, 1050, 50),
        range(1000, 0, -50),
        [100 + 137 * k % 500 for k in range(20)],
    ],
    ids=str,
)
@pytest.mark.parametrize("rows", [1, B])  # A single row's source is a weight.
def test_twenty_lengths_take_four_kernels(lengths, rows, scans):
    for length in lengths:
        assert_matches_loop(*attention("location", length, rows=rows), backend="eager", order=0)
    assert len(set(scans)) <= 4
    assert max(scan.inputs[1].shape[0] for scan in scans) <= 3 * max(lengths)


def test_short_lengths_stop_paying_for_a_long_one(scans, cheap_compiling):
    for length in (500, 400, *range(29, 20, -1)):
        assert_matches_loop(*attention("dot", length), backend="eager", order=0)
    assert len(set(scans)) == 3
    assert scans[-1].inputs[1].shape <= (40,)


def test_a_step_that_reads_no_tensor():
    for length in (11, 12, 14):
        with anyorder.backend("eager"):
            ys = anyorder.scan(
                lambda _, x, n=length: (None, x.new_ones(2, n)), None, randn(T, 5), batched=False
            )[1]
        torch.testing.assert_close(ys, ys.new_ones(T, 2, length))


def test_a_source_that_all_rows_share(scans):
    for length in range(11, 31):
        source = randn(length, H)

        def step(h, x, source=source):
            return (x + (h @ source.T).square().log().softmax(1) @ source).tanh(), None

        assert_matches_loop(step, randn(B, H), randn(T, B, H), [source], backend="eager")
    assert len(set(scans)) <= 4


@pytest.mark.parametrize(("loss", "backend"), [(F.mse_loss, "cpu"), (F.cross_entropy, "eager")])
def test_a_running_loss_over_changing_batches(loss, backend, scans):
    w, table = randn(H, H), randn(5, H)

    def step(state, inputs):
        (h, total), (word, target) = state, inputs
        h = (F.embedding(word, table) + h @ w).tanh()
        return (h, total + loss(h, target)), None

    for rows in range(11, 31):
        targets = randn(T, rows, H) if loss is F.mse_loss else torch.randint(H, (T, rows))
        xs = torch.randint(5, (T, rows)), targets
        assert_matches_loop(step, (randn(rows, H), randn()), xs, [w, table], backend=backend, order=1)
    assert len(set(scans)) <= 4


def test_a_batch_and_a_length_that_change_together(scans):
    for length in range(11, 31):
        rows = 5 + length % 7
        source = randn(rows, length, H)

        def step(state, x, source=source):
            h = (x + (scores(state[0], source).softmax(1)[:, :, None] * source).sum(1)).tanh()
            return (h, state[1] + h.square().mean()), None

        start, xs = (randn(rows, H), randn()), randn(T, rows, H)
        assert_matches_loop(step, start, xs, [source], backend="eager", order=1)
    assert len(set(scans)) <= 4


def test_matrices_are_solved_in_a_changing_batch(scans):
    """The spare rows' matrices are singular."""

    def step(state, x):
        root = torch.linalg.cholesky(x @ x.mT)
        h = torch.linalg.solve(x, root @ state[0]).tanh()
        return (h, state[1] + h.mean() + x.slogdet()[1].mean()), None

    for rows, backend in ((5, "eager"), (6, "eager"), (7, "cpu")):
        xs = (randn(T, rows, 2, 2, scale=0.3) + torch.eye(2)).detach().requires_grad_()
        assert_matches_loop(step, (randn(rows, 2, 1), randn()), xs, backend=backend, order=1)
    assert scans[-1] == scans[-2]


def test_triton_runs_a_padded_step(scans, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert_matches_loop(*attention("additive", 5), backend="eager", order=0)
    assert_matches_loop(*attention("additive", 6), backend="triton", order=1)
    assert scans[-1].inputs[1].shape == (8,)


def test_a_loop_under_fuse(scans):
    @anyorder.fuse
    def decode(xs, source):
        h, weights = xs[0], []
        for x in xs:
            weights.append(scores(h, source).softmax(1))
            h = (x + (weights[-1][:, :, None] * source).sum(1)).tanh()
        return h, torch.stack(weights, 1)

    for length in range(11, 31):
        xs, source = randn(2 * T, B, H), randn(B, length, H)
        with anyorder.backend("eager"):
            found = decode(xs, source)
        assert_same_derivatives(found, decode.__wrapped__(xs, source), [xs, source], order=1)
    assert 1 < len(set(scans)) <= 4


def test_forward_mode_vmap_and_lengths(scans):
    def run(scan, source, xs, **options):
        def step(h, x):
            return (x + (scores(h, source).softmax(1)[:, None] @ source)[:, 0]).tanh(), scores(h, source)

        return scan(step, xs[0], xs, **options)

    for length in (5, 6, 7):
        sources, xs = randn(2, B, length, H), randn(T, B, H)
        with anyorder.backend("eager"):
            ours, theirs = [
                (
                    torch.func.jvp(lambda s, f=f, xs=xs: run(f, s, xs), (sources[0],), (sources[1],)),
                    torch.vmap(lambda s, f=f, xs=xs: run(f, s, xs))(sources),
                )
                for f in (anyorder.scan, loop)
            ]
            h, ys = run(anyorder.scan, sources[0], xs, lengths=torch.tensor([T, 1]))
        assert_same_derivatives(ours, theirs, [sources, xs], order=1)
        whole, short = run(loop, sources[0], xs), run(loop, sources[0], xs[:1])
        torch.testing.assert_close((h[0], ys[:, 0]), (whole[0][0], whole[1][:, 0]))
        torch.testing.assert_close((h[1], ys[:1, 1]), (short[0][1], short[1][:, 1]))
        assert not ys[1:, 1].any()
    assert len(set(scans)) == 4


def test_a_check_sees_only_real_elements(scans):
    def run(index):
        return anyorder.scan(
            lambda h, x: (h + x.gather(1, (h[:, :1] * 0).long() + index - 1).sum(1, True), None), h, xs
        )

    h, xs = randn(B, H), randn(T, B, H)
    for length in (5, 6, 7):
        run(torch.ones(B, length, dtype=torch.long))
    assert scans[-1] == scans[-2]
    with pytest.raises(RuntimeError, match="out of bounds"):
        run(torch.zeros(B, 7, dtype=torch.long))


def test_anomaly_detection_finds_nothing_in_the_padding():
    for length in (5, 6, 7):
        source = randn(B, length, H)
        with torch.autograd.set_detect_anomaly(True), anyorder.backend("eager"):
            h, _ = anyorder.scan(
                lambda h, _, s=source: (h + s.abs().sqrt().mean(1) * h, None), randn(B, H), steps=T
            )
            assert torch.autograd.grad(h.sum(), source)[0].isfinite().all()


NUMBERS = {
    "a factor": lambda h, k: h * k / (k + 1),
    "a float": lambda h, k: F.leaky_relu(h, k / 10).clamp(max=k / 7),
    "two that are sometimes equal": lambda h, k: h * (k + 2) - h.cos() * 9,
    "an exponent": lambda h, k: h.sigmoid() ** (k + 5),
    "an order": lambda h, k: h.norm(2.5 + k, dim=1, keepdim=True) - h,
    "a column": lambda h, k: h * h[:, k, None],
    "a shift": lambda h, k: h.roll(k + 2, 1),
    "a prefix": lambda h, k: h - h[:, : k + 2].mean(1, keepdim=True),
    "a count": lambda h, k: h - h.topk(k + 2, 1).values.mean(1, keepdim=True),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_python_number_that_changes(name, scans):
    for k in range(20):
        step = lambda h, x, k=k: ((x + NUMBERS[name](h, k)).tanh(), None)  # noqa: E731
        assert_matches_loop(step, randn(B, 24), randn(T, B, 24), backend="eager", order=1)
    assert len(set(scans)) <= 4


def test_a_few_widths_keep_their_own_kernels(scans):
    for width in (5, 9, 7):
        w = randn(width, width)
        step = lambda h, x, w=w: ((x + h @ w).tanh(), None)  # noqa: E731
        assert_matches_loop(step, randn(B, width), randn(T, B, width), backend="eager", order=0)
        assert scans[-1].inputs[0].shape == (width,)


def test_a_size_that_settles_gets_its_own_kernel(scans, cheap_compiling):
    for length in (5, 6, 6, 6):
        assert_matches_loop(*attention("dot", length), backend="eager", order=0)
    assert [scan.inputs[1].shape for scan in scans] == [(5,), (8,), (8,), (6,)]


def unrolled(length):
    """Its number of ops changes with the length."""
    source = randn(B, length)

    def step(h, x):
        for column in (h[:, :1] * source).unbind(1):
            h = h + column[:, None]
        return x + h.tanh(), None

    return step, randn(B, H), randn(T, B, H), [source]


def fuses(step, start, xs, weights):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", anyorder.FallbackWarning)
        report = anyorder.explain(lambda: anyorder.scan(step, start, xs))
    return report.launches[0].backend != "loop"


def test_sizes_that_cannot_share_are_refused_until_they_recur():
    program._assemble.cache_clear()
    assert all(fuses(*unrolled(length)) for length in range(2, 6))
    with pytest.warns(anyorder.FallbackWarning, match="a size or a number in it keeps changing") as caught:
        for length in range(6, 10):
            assert_matches_loop(*unrolled(length), backend=None, order=1)
    assert len(caught) == 1
    assert fuses(*unrolled(3))
    assert [fuses(*unrolled(7)) for _ in range(3)] == [False, True, True]
    assert_matches_loop(*unrolled(12), backend="eager")


def test_a_few_odd_sizes_do_not_stop_the_others_from_sharing():
    program._assemble.cache_clear()
    for length in (20, 21, 22, 23, 1, 2, 3, 4, 5, 24):
        source = randn(B, length)

        def step(h, x, source=source):
            shares = (h[:, :1] * source).softmax(1)
            pieces = shares.split(1 if shares.shape[1] < 6 else 100, 1)
            return x + sum(piece.amax(1, keepdim=True).square() for piece in pieces), None

        assert fuses(step, randn(B, H), randn(T, B, H), [source])


def test_a_rerun_under_checkpoint_takes_the_first_runs_way(cheap_compiling):
    def rerun_later(step, start, xs, weights):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", anyorder.FallbackWarning)
            found = checkpoint(anyorder.scan, step, start, xs, use_reentrant=False)
            for _ in range(4):  # The size settles, or recurs.
                anyorder.scan(step, start, xs)
            program._assemble.cache_clear()
            assert_same_derivatives(found, loop(step, start, xs), [xs, weights[0]], order=1)

    program._assemble.cache_clear()
    assert_matches_loop(*attention("dot", 5), backend="eager", order=0)
    rerun_later(*attention("dot", 6))
    for length in range(2, 6):
        assert_matches_loop(*unrolled(length), backend="eager", order=0)
    rerun_later(*unrolled(6))


def test_a_second_model_soon_gets_its_own_kernel(monkeypatch):
    widths, padded_to = [], padded.padded_to
    monkeypatch.setattr(padded, "padded_to", lambda x, shape: widths.append(shape) or padded_to(x, shape))

    def step(h, x):
        return (h + x).softmax(-1), None

    def run(width):
        with anyorder.backend("eager"):
            anyorder.scan(step, torch.ones(2, width), torch.ones(5, 2, width))

    for width in (17, 9, 9, 9):
        run(width)
    assert widths
    widths.clear()
    run(9)
    assert not widths
