"""A critic's step with a gradient penalty on two gloo ranks, against the same step in one process."""

import pytest
import torch
from support.layer_kinds import make
from support.machine import FULL_LENGTH
from support.workers import RANKS, Critic, run_rank, train
from torch.testing import assert_close

KINDS = ["LSTM", "SRU", "MinGRU"] if FULL_LENGTH else ["LSTM", "MinGRU"]


@pytest.mark.skipif(not torch.distributed.is_gloo_available(), reason="this PyTorch has no gloo")
def test_ddp_and_fsdp2_give_the_gradients_of_one_process(tmp_path, subtests):
    """One test, since starting the ranks takes far longer than their work."""
    critics = {kind: Critic(make(kind)) for kind in KINDS}
    torch.multiprocessing.spawn(run_rank, (critics, tmp_path), RANKS)
    by_rank = [torch.load(tmp_path / f"{rank}.pt") for rank in range(RANKS)]
    for kind, critic in critics.items():
        expected = train(critic, slice(None))
        for wrapper in ("DDP", "FSDP2", "FSDP2 by layer"):
            with subtests.test(kind=kind, wrapper=wrapper):
                assert_close([found[wrapper, kind] for found in by_rank], [expected] * RANKS)
        for wrapper in ("FSDP2, resharding", "FSDP2 by layer, resharding"):
            with subtests.test(kind=kind, wrapper=wrapper):
                assert all("set_reshard_after_backward(False)" in found[wrapper, kind] for found in by_rank)
