"""Loops from public packages, each called as its documentation shows.

The list was fixed before any of them was tried. None may be dropped or resized because of its result.
"""

import importlib
import sys
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from anyorder.bench._models import MODELS, Sizes
from anyorder.bench.census._case import Case, Maker, learnt


def _imported(name: str) -> Any:
    """No loop here reads audio or images, and PyPI's builds for those do not load beside a CPU torch."""
    stubs = [each for each in ("torchaudio", "torchvision") if each not in sys.modules]
    sys.modules.update(dict.fromkeys(stubs, mock.MagicMock(__version__=torch.__version__)))
    try:
        return importlib.import_module(name)
    finally:
        for each in stubs:
            del sys.modules[each]


def _first(model: nn.Module, *inputs: Tensor) -> Any:
    return model(*inputs)[0]


def _call(model: nn.Module, *inputs: Tensor) -> Any:
    return model(*inputs)


def _sequence(small: bool, steps: int = 100, batch: int = 16, width: int = 64) -> Tensor:
    return learnt(torch.randn((3, 12, 4) if small else (batch, steps, width)))


class _Field(nn.Module):
    """A neural vector field, with the methods that each solver asks for."""

    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, size: int, width: int, channels: int = 0) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(size, width), nn.Tanh(), nn.Linear(width, size * (channels or 1)))
        self.size, self.channels = size, channels

    def forward(self, t: Tensor, y: Tensor) -> Any:
        slope = self.net(y)
        return slope.tanh().view(-1, self.size, self.channels) if self.channels else slope

    f = forward

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        return 0.3 * y.sigmoid()


def _ode(method: str, small: bool) -> Case:
    import torchdiffeq

    batch, steps, width = (3, 12, 5) if small else (20, 100, 50)
    times = torch.linspace(0, 2.5, steps)

    def solve(field: nn.Module, start: Tensor) -> Any:
        return torchdiffeq.odeint(field, start, times, method=method, rtol=1e-5, atol=1e-7)

    return Case(solve, (_Field(2, width), learnt(torch.randn(batch, 2))))


def _sde(small: bool) -> Case:
    import torchsde

    batch, steps, size = (3, 12, 2) if small else (32, 100, 4)
    times = torch.linspace(0, 1, 5)

    def solve(field: nn.Module, start: Tensor) -> Any:
        noise = torchsde.BrownianInterval(0.0, 1.0, size=start.shape, dtype=start.dtype, entropy=1)
        return torchsde.sdeint(field, start, times, bm=noise, method="euler", dt=1 / steps)

    return Case(solve, (_Field(size, 8 * size), learnt(torch.randn(batch, size))))


def _cde(small: bool) -> Case:
    import torchcde

    batch, steps, size, width = (2, 10, 3, 4) if small else (32, 100, 8, 128)
    series = 0.1 * torch.randn(batch, steps, 3).cumsum(1)
    path = torchcde.CubicSpline(torchcde.hermite_cubic_coefficients_with_backward_differences(series))

    def solve(field: nn.Module, start: Tensor) -> Any:
        options = {"step_size": 1.0}
        return torchcde.cdeint(
            path, field, start, path.interval, adjoint=False, method="rk4", options=options
        )

    return Case(solve, (_Field(size, width, channels=3), learnt(torch.randn(batch, size))))


def _kalman(smooths: bool, small: bool) -> Case:
    import torch_kf

    tracks, steps = (2, 12) if small else (32, 200)
    motion = torch.eye(4) + torch.diag(torch.ones(2), 2)
    start = torch_kf.GaussianState(torch.zeros(tracks, 4, 1), torch.eye(4).repeat(tracks, 1, 1))
    measures = torch.randn(steps, tracks, 2, 1).cumsum(0)

    def model(noise: Tensor) -> Any:
        return torch_kf.KalmanFilter(motion, torch.eye(2, 4), noise.diag(), torch.eye(2))

    def run_filter(noise: Tensor) -> Any:
        return model(noise).filter(start, measures, return_all=True).mean

    noise = torch.full((4,), 0.1)
    filtered = model(noise).filter(start, measures, return_all=True)

    def run_smoother(noise: Tensor) -> Any:
        return model(noise).rts_smooth(filtered).mean

    return Case(run_smoother if smooths else run_filter, (learnt(noise),))


def _transport(method: str, small: bool) -> Case:
    import ot

    points = 6 if small else 100
    weights, cost = torch.full((points,), 1 / points), torch.cdist(*torch.rand(2, points, 2)).square()

    def plan(cost: Tensor) -> Any:
        return ot.sinkhorn(weights, weights, cost, 0.02, method, numItermax=200, stopThr=1e-7, warn=False)

    return Case(plan, (learnt(cost),))


def _geomloss(small: bool) -> Case:
    from geomloss import SamplesLoss

    loss = SamplesLoss("sinkhorn", blur=0.01, scaling=0.9, backend="tensorized")
    return Case(_call, (loss, *map(learnt, torch.rand(2, 6 if small else 100, 2))))


def _dnc(small: bool) -> Case:
    from dnc import DNC

    width, cells = (4, 3) if small else (64, 16)
    x = _sequence(small, steps=40, width=8)
    model = DNC(x.shape[-1], width, num_hidden_layers=1, nr_cells=cells, cell_size=cells, read_heads=2)
    return Case(_first, (model, x))


def _hedger(small: bool) -> Case:
    from pfhedge.instruments import BrownianStock, EuropeanOption
    from pfhedge.nn import Hedger, MultiLayerPerceptron

    paths, days, width = (3, 12, 4) if small else (1000, 60, 32)
    option = EuropeanOption(BrownianStock(cost=1e-4), maturity=days / 250)
    option.simulate(n_paths=paths)
    features = ["log_moneyness", "time_to_maturity", "volatility", "prev_hedge"]
    hedger = Hedger(MultiLayerPerceptron(len(features), n_units=width), features)
    return Case(lambda hedger: hedger.compute_pl(option), (hedger,))


def _torchrl_layer(name: str, small: bool) -> Case:
    import torchrl.modules

    x = _sequence(small)
    return Case(_first, (getattr(torchrl.modules, name)(x.shape[-1], x.shape[-1], batch_first=True), x))


def _advantage(small: bool) -> Case:
    from torchrl.objectives.value.functional import generalized_advantage_estimate

    value, following, reward = (_sequence(small, steps=256, width=1) for _ in range(3))
    done = torch.rand(value.shape) < 0.05

    def estimate(value: Tensor, following: Tensor) -> Any:
        return generalized_advantage_estimate(0.99, 0.95, value, following, reward.detach(), done)[0]

    return Case(estimate, (value, following))


def _resetting_lstm(small: bool) -> Case:
    from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy

    x = _sequence(small, steps=128, batch=8)
    batch, steps, width = x.shape
    starts = (torch.rand(batch * steps) < 0.1).to(x.dtype)
    state = tuple(torch.zeros(2, 1, batch, width))

    def process(lstm: nn.Module, x: Tensor) -> Any:
        return RecurrentActorCriticPolicy._process_sequence(x.flatten(0, 1), state, starts, lstm)[0]

    return Case(process, (nn.LSTM(width, width), x))


def _crf(decodes: bool, small: bool) -> Case:
    from torchcrf import CRF

    emissions = _sequence(small, steps=60, batch=32, width=17)
    batch, steps, count = emissions.shape
    tags = torch.randint(count, (batch, steps))
    mask = torch.arange(steps) < torch.randint(steps // 2, steps + 1, (batch, 1))

    def likelihood(crf: Any, emissions: Tensor) -> Any:
        return crf(emissions, tags, mask, reduction="none")

    def decode(crf: Any, emissions: Tensor) -> Tensor:
        return torch.tensor([tag for path in crf.decode(emissions, mask) for tag in path])

    return Case(
        decode if decodes else likelihood, (CRF(count, batch_first=True), emissions), 2 * (not decodes)
    )


def _speech_decoder(small: bool) -> Case:
    tokens, source = _sequence(small, steps=40, batch=8), _sequence(small, steps=100, batch=8)
    width, lengths = source.shape[-1], torch.linspace(0.6, 1, len(source))
    options = {"channels": 2, "kernel_size": 2} if small else {"channels": 10, "kernel_size": 50}
    decoder = _imported("speechbrain.nnet.RNN").AttentionalRNNDecoder
    model = decoder("gru", "location", width, width, 1, width, width, **options)
    return Case(_first, (model, tokens, source, lengths))


def _light_gru(small: bool) -> Case:
    x = _sequence(small, steps=200, batch=8)
    return Case(_first, (_imported("speechbrain.nnet.RNN").LiGRU(x.shape[-1], x.shape), x))


def _spiking(small: bool) -> Case:
    neuron = _imported("spikingjelly.activation_based.neuron").ParametricLIFNode(step_mode="m")

    def spikes(neuron: Any, x: Tensor) -> Any:
        neuron.reset()
        return neuron(3 * x.transpose(0, 1))

    return Case(spikes, (neuron, _sequence(small, width=128)))


def _hidden_markov(small: bool) -> Case:
    from pomegranate.distributions import Normal
    from pomegranate.hmm import DenseHMM

    x = _sequence(small, steps=200, width=3).detach()
    states, size = 3 if small else 10, x.shape[-1]
    emitters = [Normal(torch.randn(size), torch.ones(size), covariance_type="diag") for _ in range(states)]
    edges, even = torch.rand(states, states).softmax(1), torch.full((states,), 1 / states)
    model = DenseHMM(emitters, edges=edges, starts=even, ends=even)
    return Case(lambda x: model.log_probability(x), (x,), 0)


def _mamba(small: bool) -> Case:
    from mambapy.mamba import Mamba, MambaConfig

    x = _sequence(small, steps=128, batch=4)
    return Case(_call, (Mamba(MambaConfig(d_model=x.shape[-1], n_layers=2, pscan=False)), x))


def _entmax(small: bool) -> Case:
    from entmax import entmax_bisect

    return Case(lambda scores: entmax_bisect(scores, 1.3), (_sequence(small, steps=32, width=32),), 1)


def _recurrent_layer(name: str, small: bool) -> Case:
    import torchrecurrent

    x = _sequence(small)
    return Case(_first, (getattr(torchrecurrent, name)(x.shape[-1], x.shape[-1], batch_first=True), x))


def _conjugate_gradients(small: bool) -> Case:
    from linear_operator.utils import linear_cg

    points = torch.rand(30 if small else 200, 2)
    kernel = (-10 * torch.cdist(points, points).square()).exp() + 0.05 * torch.eye(len(points))

    def solve(targets: Tensor) -> Any:
        return linear_cg(kernel.matmul, targets, tolerance=1e-3, max_iter=200)

    return Case(solve, (torch.randn(len(points), 4),), 0)


def _autoregressive_flow(small: bool) -> Case:
    from nflows.transforms import MaskedAffineAutoregressiveTransform

    batch, size, width = (3, 10, 12) if small else (64, 32, 64)
    flow = MaskedAffineAutoregressiveTransform(size, width)
    return Case(lambda flow, noise: flow.inverse(noise)[0], (flow, learnt(torch.randn(batch, size))))


def _model(name: str, small: bool) -> Case:
    model, x = MODELS[name](Sizes(2, 12, 8) if small else Sizes(4, 128, 64))
    return Case(_call, (model, learnt(x)))


# By the package's name in the registry, and the loop's.
PACKAGES: dict[tuple[str, str], Maker] = {
    ("torchdiffeq", "rk4"): partial(_ode, "rk4"),
    ("torchdiffeq", "dopri5"): partial(_ode, "dopri5"),
    ("torchsde", "Euler"): _sde,
    ("torchcde", "rk4"): _cde,
    ("torch-kf", "filter"): partial(_kalman, False),
    ("torch-kf", "smoother"): partial(_kalman, True),
    ("POT", "Sinkhorn"): partial(_transport, "sinkhorn"),
    ("POT", "log Sinkhorn"): partial(_transport, "sinkhorn_log"),
    ("geomloss", "Sinkhorn"): _geomloss,
    ("dnc", "DNC"): _dnc,
    ("pfhedge", "hedger"): _hedger,
    ("torchrl", "LSTM"): partial(_torchrl_layer, "LSTM"),
    ("torchrl", "GRU"): partial(_torchrl_layer, "GRU"),
    ("torchrl", "advantage"): _advantage,
    ("sb3-contrib", "LSTM with resets"): _resetting_lstm,
    ("pytorch-crf", "likelihood"): partial(_crf, False),
    ("pytorch-crf", "decode"): partial(_crf, True),
    ("speechbrain", "decoder"): _speech_decoder,
    ("speechbrain", "LiGRU"): _light_gru,
    ("spikingjelly", "PLIF"): _spiking,
    ("pomegranate", "HMM"): _hidden_markov,
    ("mambapy", "Mamba"): _mamba,
    ("entmax", "bisection"): _entmax,
    ("torchrecurrent", "LEM"): partial(_recurrent_layer, "LEM"),
    ("torchrecurrent", "coRNN"): partial(_recurrent_layer, "coRNN"),
    ("linear-operator", "conjugate gradients"): _conjugate_gradients,
    ("nflows", "MAF inverse"): _autoregressive_flow,
    **{
        ("transformers", name): partial(_model, name)
        for name in ("RWKV", "Mamba", "gated delta rule", "RecurrentGemma")
    },
    **{("ncps", name): partial(_model, name) for name in ("CfC", "LTC")},
    ("snntorch", "two layers"): partial(_model, "snntorch"),
}
