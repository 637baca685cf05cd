"""The section that needs a GPU."""

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

import anyorder
from anyorder.bench._peers import SRU
from anyorder.bench._problems import Problem, shapes
from anyorder.bench._processes import Host, Step
from anyorder.bench._session import OURS, Contender, Session
from anyorder.bench._tables import Row, Table, ratio
from anyorder.bench._torch_jobs import job_step, stock_layer

CUDNN, NO_CUDNN = Host("cudnn"), Host("cudnn-off")

# One width whose weights stay on chip, the widest at which we aim to match cuDNN, and a wide one.
_SHAPES = shapes("100,16,64", "256,32,128", "35,64,512")
_CAPTION = (
    "Milliseconds with TF32 off, then how many times faster anyorder is, and the least that it aims for. "
    "cuDNN and the sru package have no second derivative."
)


def gpu(session: Session) -> Iterator[Table]:
    """Training and penalty steps on CUDA, beside cuDNN, cuDNN off and the sru package."""
    if torch.cuda.is_available():
        yield Table(f"On {torch.cuda.get_device_name()}", _CAPTION, rows_on("cuda", session))
    else:
        session.skip("gpu: PyTorch finds no CUDA device")


def rows_on(device: str, session: Session) -> list[Row]:
    rows: list[Row] = []
    for problem in session.problems(_SHAPES, ("train", "penalty"), ("SRU", "GRU", "LSTM")):
        peers = [] if problem.cell == "SRU" else [NO_CUDNN]
        if problem.job == "train":
            peers.append(SRU if problem.cell == "SRU" else CUDNN)
        contenders = {
            host.name: Contender(host, partial(_step, host, problem, device)) for host in (OURS, *peers)
        }
        times = session.race(problem, contenders)
        ratios = {f"× {peer.name}": ratio(times.get(peer.name), times.get(OURS.name)) for peer in peers}
        rows.append({**problem.labels(), "Aim": _aim(problem), **times, **ratios})
    return rows


def _aim(problem: Problem) -> str | None:
    if problem.job == "penalty":
        return None if problem.cell == "SRU" else f"5 × {NO_CUDNN.name}"
    if problem.cell == "SRU":
        return f"1 × {SRU.name}"
    return f"1 × {CUDNN.name}" if problem.cell == "LSTM" and problem.shape.hidden <= 128 else None


def _step(host: Host, problem: Problem, device: str) -> Step:
    layer = problem.layer() if host == OURS else stock_layer(problem)
    step = job_step(problem.job, layer.to(device), problem.input().to(device))

    def finished_step() -> Mapping[str, Tensor]:
        # Forced, so that a fallback is a fault. cuDNN would use TF32 by default, which the others do not.
        with anyorder.backend("triton"), torch.backends.cudnn.flags(enabled=host == CUDNN, allow_tf32=False):
            results = step()
        torch.get_device_module(device).synchronize()
        return results

    return finished_step
