"""Layers that run inside DataLoader workers."""

import multiprocessing

import pytest
import torch
from support.layer_kinds import WIDTH, make, results
from support.workers import Encoded
from torch.testing import assert_close


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_run_kernels_after_the_parent_has_used_its_threads(start):
    if start not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this platform cannot {start}")
    x = torch.randn(64, 256, WIDTH)  # Enough work to be split between threads.
    modules = [make("LSTM"), make("MinGRU")]
    with torch.no_grad():
        results(modules[0], x)
    loader = torch.utils.data.DataLoader(
        Encoded(modules, x), batch_size=None, num_workers=1, multiprocessing_context=start, timeout=300
    )
    for module, (found, backends) in zip(modules, list(loader), strict=True):
        assert backends == ["cpu"]
        assert_close(found, results(module, x))
