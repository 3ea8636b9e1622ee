"""Writes the rank-file samples in this folder with DeepSpeed and PyTorch, on CPU processes over gloo.

    pip install torch deepspeed safetensors && python make_ranks.py

Beside each sample, `NAME.safetensors` holds its whole tensors as the library itself gathers them, under the names
that `audit` lists.
"""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

HERE = Path(__file__).parent
MOMENTS = ("exp_avg", "exp_avg_sq")
# An optional fast path, which would be compiled on first use.
vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None


class Net(nn.Module):
    """Sizes that no world size divides, a tied head, a frozen weight and a buffer."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(11, 5)
        self.frozen = nn.Linear(5, 7, bias=False).requires_grad_(False)
        self.proj = nn.Linear(7, 5)
        self.head = nn.Linear(5, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("inv_freq", torch.rand(4))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.proj(self.frozen(self.embed(ids))))
        return nn.functional.cross_entropy(logits.float(), ids.roll(1))


def adamw(model: nn.Module) -> torch.optim.AdamW:
    trained = [p for p in model.parameters() if p.requires_grad]
    matrices, vectors = [p for p in trained if p.ndim > 1], [p for p in trained if p.ndim == 1]
    return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}], lr=2e-3, eps=1e-7)


def expect(folder: Path, tensors: dict[str, torch.Tensor]) -> None:
    if dist.get_rank() == 0:
        whole = {name: tensor.detach().clone().contiguous() for name, tensor in tensors.items()}
        save_file(whole, f"{folder}.safetensors")


def zero(folder: Path, **options: Any) -> None:
    model = Net()
    expected = {"module/frozen.weight": model.frozen.weight.bfloat16()}
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": options}
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)
    for _ in range(2):
        engine.backward(engine(torch.arange(11).roll(dist.get_rank())))
        engine.step()
    engine.save_checkpoint(folder)
    if options["stage"] < 3:
        # DeepSpeed links parameters to their state before the second group has any.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    expected["module/inv_freq"] = model.inv_freq
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            master = f"module/{name}" if options["stage"] == 3 else f"optimizer/state/{name}/master_param"
            expected[master] = safe_get_full_fp32_param(parameter)
            for key in MOMENTS:
                expected[f"optimizer/state/{name}/{key}"] = safe_get_full_optimizer_state(parameter, key)
    expect(folder, expected)
    if dist.get_rank() == 0:
        for script in folder.glob("*.py"):
            script.unlink()


def fsdp(folder: Path) -> None:
    model = fully_shard(Net(), mesh=init_device_mesh("cpu", (3,)))
    optimizer = adamw(model)
    model(torch.arange(11)).backward()
    optimizer.step()
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder.name + "/step_1")
    expected = {f"model/{name}": weights[name].full_tensor() for name in ("embed.weight", "frozen.weight", "proj.bias")}
    for name, moments in state["state"].items():
        expected |= {f"optimizer/state/{name}/{key}": moments[key].full_tensor() for key in MOMENTS}
    expect(folder, expected)


def grid(folder: Path) -> None:
    """Shards in two dimensions, an empty shard and a replica."""
    mesh = init_device_mesh("cpu", (2, 2))
    torch.manual_seed(0)
    whole = {"a.weight": torch.randn(5, 7), "b.weight": torch.randn(3, 5, 3).half(), "c.weight": torch.randn(1, 3)}
    placements = [[Shard(0), Shard(1)], [Shard(2), Shard(1)], [Shard(0), Replicate()]]
    sharded = {name: distribute_tensor(whole[name], mesh, where) for name, where in zip(whole, placements, strict=True)}
    dcp.save(sharded, checkpoint_id=folder.name + "/step_1")
    expect(folder, whole)


SAMPLES: dict[int, dict[str, Callable[[Path], None]]] = {
    3: {
        "zero2": lambda folder: zero(folder, stage=2, round_robin_gradients=True),
        "zero3": lambda folder: zero(folder, stage=3, sub_group_size=10, stage3_param_persistence_threshold=8),
        "fsdp": fsdp,
    },
    4: {"grid": grid},
}


def work(rank: int, world: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(29730 + world))
    dist.init_process_group("gloo")
    for name, write in SAMPLES[world].items():
        write(Path(name))


if __name__ == "__main__":
    os.chdir(HERE)
    for world, samples in SAMPLES.items():
        for name in samples:
            shutil.rmtree(name, ignore_errors=True)
        torch.multiprocessing.start_processes(work, (world,), world, start_method="fork")
