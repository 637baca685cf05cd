"""Sections on other ways to use the layers: packed input, single cells, users' own cells, and high orders."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

import anyorder
import anyorder.nn
from anyorder.bench._layers import against_peers
from anyorder.bench._peers import TORCH, TORCH_NO_ONEDNN
from anyorder.bench._problems import ORDER_JOBS, STANDARD_SHAPES, Problem, shapes
from anyorder.bench._processes import Step
from anyorder.bench._session import OURS, Contender, Session
from anyorder.bench._share import SHARE
from anyorder.bench._tables import Row, Table, difference, ratio
from anyorder.bench._torch_jobs import job_step, our_step, stock_step

State = tuple[Tensor, Tensor]


def packed(session: Session) -> Iterator[Table]:
    """Rows of different lengths, packed or with `lengths=`, against the padded batch."""
    builds = {"padded": our_step, "lengths=": _lengths_step, "packed": _packed_step}
    rows: list[Row] = []
    for problem in session.problems(shapes("2000,16,64")):
        contenders = {name: Contender(OURS, partial(build, problem)) for name, build in builds.items()}
        times = session.race(problem, contenders, agree=False)
        rows.append(
            {
                **problem.labels(),
                **times,
                "× packed / padded": ratio(times.get("packed"), times.get("padded")),
            }
        )
    yield Table("Packed input", "Milliseconds. The rows' lengths run from T/2 to T, unsorted.", rows)


def cell_calls(session: Session) -> Iterator[Table]:
    """One call of RNNCell, GRUCell or LSTMCell, against torch.nn's."""
    cells, small = ["RNN", "GRU", "LSTM"], shapes("1,1,48", "1,16,48", "1,16,128")
    rows: list[Row] = []
    for job, sizes in (("infer", small), ("train", small), ("penalty", shapes("1,16000,20"))):
        for problem in session.problems(sizes, [job], cells):
            contenders = {
                host.name: Contender(host, partial(_cell_step, problem, host is OURS))
                for host in (OURS, TORCH)
            }
            times = session.race(problem, contenders, with_share=True)
            faster = ratio(times.get(TORCH.name), times.get(OURS.name))
            rows.append({**problem.labels(), **times, SHARE: session.our_share, "× faster": faster})
    yield Table(
        "Single cell calls", "Milliseconds for one step of time, from a state that is not zero.", rows
    )


def own_cell(session: Session) -> Iterator[Table]:
    """An LSTM written for `anyorder.scan` against the built-in one, and the layer-norm LSTM against JAX."""
    builds = {"built in": our_step, "own cell": _own_lstm_step}
    rows: list[Row] = []
    for problem in session.problems(STANDARD_SHAPES, cells=["LSTM"]):
        times = session.race(
            problem, {name: Contender(OURS, partial(builds[name], problem)) for name in builds}
        )
        own, built_in = times.get("own cell"), times.get("built in")
        rows.append(
            {**problem.labels(), **times, "extra": difference(own, built_in), "× time": ratio(own, built_in)}
        )
    yield Table("An LSTM written for anyorder.scan", "Milliseconds, with the tracing of each call.", rows)
    problems = session.problems(STANDARD_SHAPES, ["penalty"], ["LayerNormLSTM"])
    yield from against_peers(session, "Layer-norm LSTM", problems)


def scan_cost(session: Session) -> Iterator[Table]:
    """What a warm anyorder.scan costs beyond its kernel, in plain steps of a layer-norm LSTM."""
    rows: list[Row] = []
    for problem in session.problems(shapes("1,4,16"), ["infer"], ["LayerNormLSTM"]):
        ways = ("scan", "plain step")
        times = session.race(
            problem, {name: Contender(OURS, partial(_one_step, problem, name == "scan")) for name in ways}
        )
        rows.append(
            {**problem.labels(), **times, "× time": ratio(times.get("scan"), times.get("plain step"))}
        )
    yield Table("The cost of a scan", "Milliseconds for one step, whose kernel takes next to no time.", rows)


def orders(session: Session) -> Iterator[Table]:
    """The cost of an LSTM's derivatives of orders 1 to 6."""
    rows: list[Row] = []
    for problem in session.problems(shapes("16,8,32"), ORDER_JOBS, ["LSTM"]):
        contenders = {
            OURS.name: Contender(OURS, partial(our_step, problem)),
            TORCH_NO_ONEDNN.name: Contender(TORCH_NO_ONEDNN, partial(stock_step, problem, onednn=False)),
        }
        times = session.race(problem, contenders)
        faster = ratio(times.get(TORCH_NO_ONEDNN.name), times.get(OURS.name))
        first = session.first_call_seconds.get(OURS.name)
        rows.append({**problem.labels(), **times, "our first call, s": first, "× faster": faster})
    caption = (
        "Milliseconds for a derivative of Σy² in the weights, by repeated reverse mode. "
        "A first call compiles only what the orders above it in the table have not."
    )
    yield Table("Orders of derivative", caption, rows)


def _lengths(problem: Problem) -> Tensor:
    steps, batch = problem.shape[:2]
    return torch.linspace(steps, (steps + 1) // 2, batch).long().roll(batch // 2)


def _lengths_step(problem: Problem) -> Step:
    layer, lengths = problem.layer(), _lengths(problem)
    return job_step(problem.job, layer, problem.input(), lambda x: layer(x, lengths=lengths)[0])


def _packed_step(problem: Problem) -> Step:
    layer = problem.layer()
    sequences = pack_padded_sequence(problem.input(), _lengths(problem), enforce_sorted=False)
    return job_step(problem.job, layer, sequences.data, lambda x: layer(sequences._replace(data=x))[0].data)


def _cell_step(problem: Problem, ours: bool) -> Step:
    _, batch, hidden, inputs = problem.shape
    torch.manual_seed(0)
    cell = getattr(anyorder.nn if ours else nn, f"{problem.cell}Cell")(inputs, hidden)
    h, c = torch.randn(2, batch, hidden)
    forward = (lambda x: cell(x, (h, c))[0]) if problem.cell == "LSTM" else (lambda x: cell(x, h))
    return job_step(problem.job, cell, problem.input()[0], forward)


def _one_step(problem: Problem, scanned: bool) -> Step:
    layer, zero = problem.layer(), torch.zeros(problem.shape.batch, problem.shape.hidden)
    cell = layer.get_submodule("cells.0")

    def step(state: State, x: Tensor) -> tuple[State, Tensor]:
        h, c = cell(x, state)
        return (h, c), h

    def forward(x: Tensor) -> Tensor:
        final: State = (anyorder.scan(step, (zero, zero), x[:1]) if scanned else step((zero, zero), x[0]))[0]
        return final[0]

    return job_step(problem.job, layer, problem.input(), forward)


def _own_lstm_step(problem: Problem) -> Step:
    layer = problem.layer()
    weight_ih, weight_hh, bias_ih, bias_hh = layer.parameters()
    zero = torch.zeros(problem.shape.batch, problem.shape.hidden)

    def step(state: State, x: Tensor) -> tuple[State, Tensor]:
        h, c = state
        i, f, g, o = (x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh).chunk(4, dim=-1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return (h, c), h

    return job_step(problem.job, layer, problem.input(), lambda x: anyorder.scan(step, (zero, zero), x)[1])
