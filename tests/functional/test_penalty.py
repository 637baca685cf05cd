import pytest
import torch
from torch import nn
from torch.autograd import grad

from anyorder import gradient_penalty, r1_penalty


def seeded():
    return torch.Generator().manual_seed(5)


def data(*shape):
    return torch.randn(2, *shape, dtype=torch.float64).unbind()


def wgan(critic, x, **options):
    return gradient_penalty(critic, x, x, **options)


both_penalties = pytest.mark.parametrize("penalty", [wgan, r1_penalty])


@pytest.fixture
def critic():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1, bias=False)).double()


def norms_one_by_one(critic, samples):
    """Each sample is a list of tensors, scored alone."""
    norms = []
    for sample in samples:
        leaves = [x.clone().requires_grad_() for x in sample]
        slopes = grad(critic(*leaves).sum(), leaves, create_graph=True)
        norms.append(torch.cat([slope.flatten() for slope in slopes]).norm())
    return torch.stack(norms)


def assert_same_with_gradients(actual, expected, critic):
    torch.testing.assert_close(actual, expected)
    weights = list(critic.parameters())
    torch.testing.assert_close(grad(actual, weights), grad(expected, weights))


@pytest.mark.parametrize("batch_dim", [0, 1, -2, -3])
@pytest.mark.parametrize("one_sided", [False, True])
def test_equals_the_definition(critic, batch_dim, one_sided):
    real, fake = data(5, 6, 3)
    shares = torch.rand(real.shape[batch_dim], generator=seeded(), dtype=torch.float64)
    pairs = zip(shares, real.unbind(batch_dim), fake.unbind(batch_dim), strict=True)
    norms = norms_one_by_one(critic, [[e * r + (1 - e) * f] for e, r, f in pairs])
    target = norms.mean().item()
    excess = (norms - target).clamp(min=0) if one_sided else norms - target

    actual = gradient_penalty(
        critic, real, fake, batch_dim=batch_dim, target=target, one_sided=one_sided, generator=seeded()
    )
    assert_same_with_gradients(actual, excess.square().mean(), critic)


@pytest.mark.parametrize("batch_dim", [0, -2])
def test_r1_is_the_mean_squared_norm(critic, batch_dim):
    real, _ = data(5, 6, 3)
    expected = norms_one_by_one(critic, [[x] for x in real.unbind(batch_dim)]).square().mean()
    assert_same_with_gradients(r1_penalty(critic, real, batch_dim=batch_dim), expected, critic)


def test_a_tuple_shares_one_coefficient_and_one_norm(critic):
    def joint(sequence, label):
        return critic(sequence * label)

    real, fake = zip(data(5, 6, 3), data(6, 3), strict=True)
    shares = torch.rand(6, 1, generator=seeded(), dtype=torch.float64)
    mixed = [(shares * r + (1 - shares) * f).unbind(-2) for r, f in zip(real, fake, strict=True)]
    expected = (norms_one_by_one(joint, zip(*mixed, strict=True)) - 1).square().mean()
    actual = gradient_penalty(joint, real, fake, batch_dim=-2, generator=seeded())
    assert_same_with_gradients(actual, expected, critic)


@pytest.mark.parametrize("shape", [(), (2,), (2, 1), (1, 2, 1)])
def test_scores_of_any_shape_are_summed(shape):
    def linear(x):
        scores = x @ torch.tensor([3.0, 4.0])
        return scores.view(shape) if shape else scores.sum()

    assert wgan(linear, torch.ones(2, 2)).item() == pytest.approx(16)


def test_samples_may_be_scalars():
    assert r1_penalty(torch.square, torch.tensor([1.0, 2.0])) == 10


@both_penalties
def test_data_is_detached_and_untouched(critic, penalty):
    source = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    x = source * 2
    penalty(lambda x: critic(x.relu_()), x).backward()
    assert source.grad is None
    assert torch.equal(x, source * 2)
    assert critic[0].weight.grad.any()


def test_a_generator_leaves_the_global_random_state(critic):
    real, fake = data(4, 3)
    state = torch.get_rng_state()
    gradient_penalty(critic, real, fake, generator=seeded())
    assert torch.equal(state, torch.get_rng_state())
    assert gradient_penalty(critic, real, fake) != gradient_penalty(critic, real, fake)


@pytest.mark.parametrize(("target", "value", "curvature"), [(1.0, 1, 0), (0.0, 0, 2)])
def test_a_zero_gradient_gives_no_nan(target, value, curvature):
    w = torch.zeros(3, requires_grad=True)
    penalty = wgan(lambda x: x @ w, torch.ones(2, 3), target=target)
    (first,) = grad(penalty, w, create_graph=True)
    (second,) = grad(first.sum(), w)
    assert penalty == value
    assert first.tolist() == [0] * 3
    assert second.tolist() == [curvature] * 3


def test_a_gradient_whose_square_underflows_keeps_its_direction():
    w = torch.tensor([3e-30, 4e-30], requires_grad=True)
    (first,) = grad(wgan(lambda x: x @ w, torch.ones(1, 2)), w, create_graph=True)
    torch.testing.assert_close(first, torch.tensor([-1.2, -1.6]))
    assert grad(first.sum(), w)[0].isfinite().all()


def test_a_nan_gradient_is_not_hidden():
    assert wgan(lambda x: x * torch.nan, torch.ones(2, 3)).isnan()


@both_penalties
def test_half_precision_is_summed_in_float32(penalty):
    result = penalty(lambda x: x * 300, torch.ones(2, 1, dtype=torch.float16))
    assert result.dtype == torch.float32
    assert result == (299 if penalty is wgan else 300) ** 2


def test_fake_may_be_narrower_than_real(critic):
    real, fake = data(4, 3)
    narrow, wide = (
        gradient_penalty(critic, real, x, generator=seeded()) for x in (fake.float(), fake.float().double())
    )
    assert narrow == wide


@both_penalties
def test_an_ignored_input_has_a_zero_gradient(critic, penalty):
    x, ignored = data(4, 3)
    assert_same_with_gradients(penalty(lambda x, _: critic(x), (x, ignored)), penalty(critic, x), critic)


@pytest.mark.parametrize("cut", [lambda critic, x: critic(x.detach()), lambda critic, x: critic(x).detach()])
def test_a_critic_cut_from_its_input_warns(critic, cut):
    with pytest.warns(UserWarning, match="No gradient flows") as caught:
        assert gradient_penalty(lambda x: cut(critic, x), *data(4, 3)) == 1
    assert caught[0].filename == __file__


@both_penalties
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_value_is_right_with_gradients_disabled(critic, penalty, mode):
    x, _ = data(4, 3)
    with mode():
        value = penalty(critic, x.clone())
    assert not value.requires_grad
    torch.testing.assert_close(value, penalty(critic, x))


@both_penalties
def test_under_torch_func(critic, penalty):
    x, _ = data(4, 3)
    weights = dict(critic.named_parameters())
    actual = torch.func.grad(lambda w: penalty(lambda x: torch.func.functional_call(critic, w, x), x))(
        weights
    )
    torch.testing.assert_close(tuple(actual.values()), grad(penalty(critic, x), list(weights.values())))


@both_penalties
def test_a_compiled_critic_is_refused(penalty):
    w = torch.randn(3, requires_grad=True)
    # The backward needs only 2w, which is saved with no link to w.
    compiled = torch.compile(lambda x: x * (2 * w), backend="aot_eager")
    with (
        torch._functorch.config.patch(donated_buffer=False),
        pytest.raises(RuntimeError, match="Pass the uncompiled critic"),
    ):
        penalty(lambda x: compiled(x).tanh(), torch.randn(4, 3))


def test_a_compiled_training_step_keeps_its_penalty(critic):
    x, _ = data(4, 3)

    def loss(x):
        return critic(x).mean() + r1_penalty(critic, x)

    assert_same_with_gradients(torch.compile(loss, backend="aot_eager")(x), loss(x), critic)


def test_a_backward_marked_once_differentiable_is_refused(critic):
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, g: 2 * g))

    with pytest.raises(RuntimeError, match="once_differentiable"):
        gradient_penalty(lambda x: critic(Once.apply(x)), *data(4, 3))


X = torch.ones(4, 3)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"critic": X}, TypeError, "critic must be callable, but got Tensor"),
        ({"critic": lambda x: (x, x)}, TypeError, "one tensor of scores, but returned tuple"),
        ({"real": X.numpy()}, TypeError, "real must be a tensor, but got ndarray"),
        ({"real": ()}, ValueError, "real must hold at least one tensor"),
        ({"real": X[:0]}, ValueError, r"real must not be empty, but has shape \(0, 3\)"),
        ({"real": (X, X[:2])}, ValueError, r"one size along batch_dim=0, but have \[4, 2\]"),
        (
            {"fake": (X, X.long())},
            TypeError,
            r"fake\[1\] must have a floating-point dtype, but got torch.int64",
        ),
        ({"fake": X[:1]}, ValueError, r"which is \(4, 3\) on cpu, but got \(1, 3\) on cpu"),
        ({"fake": (X, X)}, ValueError, "fake must match real"),
        ({"fake": X.to("meta")}, ValueError, r"but got \(4, 3\) on meta"),
        ({"batch_dim": 2}, ValueError, "batch_dim=2 is not an axis of real"),
        ({"batch_dim": -3}, ValueError, "batch_dim=-3 is not an axis of real"),
        ({"batch_dim": None}, TypeError, "batch_dim must be an int"),
        ({"batch_dim": True}, TypeError, "batch_dim must be an int"),
        ({"target": "1"}, TypeError, "target must be a number"),
        ({"target": -1.0}, ValueError, "target is a norm"),
        ({"target": torch.nan}, ValueError, "target is a norm"),
        ({"generator": nn.Identity()}, TypeError, "generator must be a torch.Generator"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        gradient_penalty(**{"critic": torch.sin, "real": X, "fake": X, **changes})
