"""The libraries that our layers are compared with, and which of them can run a problem."""

from functools import partial

import numpy as np
import torch

from anyorder.bench._problems import CELLS, Problem
from anyorder.bench._processes import Host, Step
from anyorder.bench._session import OURS, Contender
from anyorder.bench._torch_jobs import our_step, stock_step

TORCH = Host("torch")
TORCH_NO_ONEDNN = Host("torch-no-onednn")
SRU = Host("sru", requires=("sru",))
JAX = Host("jax", requires=("jax",))
ONNX_RUNTIME = Host("onnxruntime", requires=("onnx", "onnxruntime"))
# With no cache, its first call is timed with its compiling, as ours is.
COMPILE = Host("torch.compile").with_environment(TORCHINDUCTOR_FORCE_DISABLE_CACHES="1")
DNC = Host("dnc", requires=("dnc",))
LAYER_PEERS = (TORCH, TORCH_NO_ONEDNN, SRU, JAX, ONNX_RUNTIME)

# Where each of ONNX's gates is in PyTorch's order.
_ONNX_GATES = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 3, 1, 2]}


def layer_contenders(problem: Problem) -> dict[str, Contender]:
    """Ours first, then every peer that has the cell and the job."""
    builders = {OURS: partial(our_step, problem)}
    if problem.cell == "SRU":
        builders[SRU] = partial(stock_step, problem)
    elif problem.cell in CELLS:
        builders[TORCH] = partial(stock_step, problem)
        builders[TORCH_NO_ONEDNN] = partial(stock_step, problem, onednn=False)
    builders[JAX] = partial(_jax_step, problem)
    if problem.job == "infer" and problem.cell in _ONNX_GATES:
        builders[ONNX_RUNTIME] = partial(_onnx_step, problem)
    return {host.name: Contender(host, build) for host, build in builders.items()}


def _jax_step(problem: Problem) -> Step:
    from anyorder.bench._jax_jobs import jax_step

    return jax_step(problem)


def _onnx_step(problem: Problem) -> Step:
    """A graph of one node, ONNX's own op for the cell, with its weights as constants."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    order = _ONNX_GATES[problem.cell]
    weight_ih, weight_hh, bias_ih, bias_hh = (
        weight.detach().unflatten(0, (len(order), -1))[order].flatten(0, 1).numpy()[None]
        for weight in problem.layer().parameters()
    )
    constants = {"W": weight_ih, "R": weight_hh, "B": np.concatenate([bias_ih, bias_hh], axis=1)}
    node = helper.make_node(problem.cell, ["X", *constants], ["Y"], hidden_size=problem.shape.hidden)
    if problem.cell == "GRU":
        node.attribute.append(helper.make_attribute("linear_before_reset", 1))
    x = problem.input().numpy()
    graph = helper.make_graph(
        [node],
        problem.cell,
        [helper.make_tensor_value_info("X", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("Y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda: {"output": session.run(None, {"X": x})[0][:, 0]}
