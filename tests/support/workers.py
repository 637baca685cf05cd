"""What runs in other processes, which must be able to import it."""

import copy
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from support.layer_kinds import results, sequences
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import anyorder

RANKS = 2


class Encoded(torch.utils.data.Dataset):
    """Item i is what module i makes of `x`, and the backends that made it."""

    def __init__(self, modules, x):
        self.modules, self.x = modules, x

    def __len__(self):
        return len(self.modules)

    @torch.no_grad()
    def __getitem__(self, index):
        report = anyorder.explain(results, self.modules[index], self.x)
        return report.result, sorted({launch.backend for launch in report.launches})


class Critic(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer, torch.nn.Linear(layer.hidden_size, 1, bias=False)

    def forward(self, x):
        return self.head(self.layer(x)[0]).mean(0)


def critic_step(critic, rows):
    """WGAN-GP's loss on some of four rows. Real and fake are mixed evenly, so that every process agrees."""
    real, fake = (torch.cat([sequences(seed), sequences(seed + 2)], 1)[:, :4][:, rows] for seed in (1, 2))
    mixed = (real + fake) / 2
    distance = (critic(fake) - critic(real)).mean()
    (distance + 10 * anyorder.gradient_penalty(critic, mixed, mixed, batch_dim=1)).backward()


def train(critic, rows):
    """The gradients of two steps. The second shows that the first left the wrapper in order."""
    optimizer, found = torch.optim.SGD(critic.parameters(), lr=0.01), []
    for _ in range(2):
        optimizer.zero_grad()
        with anyorder.backend("cpu"):
            critic_step(critic, rows)
        for module in critic.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # Or the next step would use the gathered weights of this one.
        grads = [parameter.grad for parameter in critic.parameters()]
        found.append([grad.full_tensor() if isinstance(grad, DTensor) else grad.clone() for grad in grads])
        optimizer.step()
    return found


def run_rank(rank, critics, folder):
    """Saves the gradients, or the error, that each critic gives under each wrapper."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(minutes=2))
    rows, found = slice(rank, None, RANKS), {}
    for kind, critic in critics.items():
        found["DDP", kind] = train(DistributedDataParallel(copy.deepcopy(critic)), rows)
        for wrapper, each_layer in (("FSDP2", False), ("FSDP2 by layer", True)):
            sharded = _sharded(critic, each_layer)
            sharded.set_reshard_after_backward(False)
            found[wrapper, kind] = train(sharded, rows)
    for kind, critic in critics.items():
        for wrapper, each_layer in (("FSDP2", False), ("FSDP2 by layer", True)):
            try:
                critic_step(_sharded(critic, each_layer), rows)
            except RuntimeError as error:
                found[f"{wrapper}, resharding", kind] = str(error)
    torch.save(found, folder / f"{rank}.pt")
    dist.destroy_process_group()


def _sharded(critic, each_layer):
    critic, mesh = copy.deepcopy(critic), dist.device_mesh.init_device_mesh("cpu", (RANKS,))
    if each_layer:
        fully_shard(critic.layer, mesh=mesh)
    return fully_shard(critic, mesh=mesh)
