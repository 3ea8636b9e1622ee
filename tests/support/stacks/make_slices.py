"""Writes the samples of model-parallel saves in this folder, on four CPU processes over gloo.

    pip install torch deepspeed transformers safetensors megatron-core && python make_slices.py [NAME...]

Beside each, `NAME.safetensors` holds whole tensors as the library gathers them, under the names that `audit` lists.
"""

import argparse
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from make_ranks import HERE, MOMENTS, adamw, expect

# isort: split
import deepspeed
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from deepspeed.utils import safe_get_full_optimizer_state
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WORLD = 4
ZERO_1 = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1}, "steps_per_print": 100}


def from_all(tensors: dict[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
    gathered: list = [None] * WORLD
    dist.all_gather_object(gathered, {name: tensor.detach().clone() for name, tensor in tensors.items()})
    return gathered


def with_moments(parameters: dict[str, nn.Parameter]) -> dict[str, torch.Tensor]:
    tensors = {f"module/{name}": parameter.data for name, parameter in parameters.items()}
    for name, parameter in parameters.items():
        tensors |= {f"optimizer/state/{name}/{key}": safe_get_full_optimizer_state(parameter, key) for key in MOMENTS}
    return tensors


def save(engine: deepspeed.DeepSpeedEngine, folder: Path) -> None:
    engine.save_checkpoint(folder)
    engine.optimizer._hp_optimizer_states_linked = False
    engine.optimizer._lazy_init_hp_params_optimizer_state()
    if dist.get_rank() == 0:
        for script in folder.glob("*.py"):
            script.unlink()


def autotp(folder: Path) -> None:
    """Two tensor-parallel ranks, each partitioned over two more."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=10, **sizes))
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    config = ZERO_1 | {"tensor_parallel": {"autotp_size": 2}}
    engine, *_ = deepspeed.initialize(model=model, config=config | {"optimizer": ADAM})
    for _ in range(2):
        ids = torch.arange(10).roll(dist.get_rank() // 2)[None]
        engine.backward(engine(ids, labels=ids).loss)
        engine.step()
    save(engine, folder)
    first, second, *_ = from_all(with_moments(dict(model.named_parameters())))
    whole = {}
    for name, tensor in first.items():
        shape = shapes[name.removeprefix("optimizer/").split("/")[1]]
        cut = [dim for dim, size in enumerate(shape) if size != tensor.shape[dim]]
        whole[name] = torch.cat([tensor, second[name]], cut[0]) if cut else tensor
    expect(folder, whole)


ADAM = {"type": "AdamW", "params": {"lr": 2e-3, "torch_adam": True}}


def pipeline(folder: Path) -> None:
    """Two stages with a tied embedding, each partitioned over two ranks."""
    from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec

    def head(embedding: nn.Embedding, hidden: torch.Tensor) -> torch.Tensor:
        return hidden @ embedding.weight.T

    torch.manual_seed(0)
    layers = [TiedLayerSpec("embed", nn.Embedding, 11, 5), LayerSpec(nn.Linear, 5, 7), torch.tanh]
    layers += [LayerSpec(nn.Linear, 7, 5), LayerSpec(nn.LayerNorm, 5)]
    layers += [TiedLayerSpec("embed", nn.Embedding, 11, 5, forward_fn=head)]
    model = PipelineModule(layers, num_stages=2, loss_fn=nn.CrossEntropyLoss(), partition_method="uniform")
    engine, *_ = deepspeed.initialize(model=model, config=ZERO_1 | {"optimizer": ADAM})
    for _ in range(2):
        engine.train_batch(iter([(torch.arange(11), torch.arange(11).roll(1 + dist.get_rank() % 2))]))
    save(engine, folder)
    whole = {
        name: tensor for own in from_all(with_moments(dict(model.named_parameters()))) for name, tensor in own.items()
    }
    expect(folder, {name.replace("tied_modules.embed", "0"): tensor for name, tensor in whole.items()})


def experts(folder: Path) -> None:
    """Four experts on two expert-parallel ranks, each partitioned over two."""
    from deepspeed.moe.layer import MoE

    class Mixture(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.proj, self.moe = nn.Linear(5, 5), MoE(5, nn.Linear(5, 5), num_experts=4, ep_size=2, use_rts=False)

        def forward(self, hidden: torch.Tensor) -> torch.Tensor:
            return self.moe(self.proj(hidden))[0].square().mean()

    torch.manual_seed(dist.get_rank())
    model = Mixture()
    engine, *_ = deepspeed.initialize(model=model, config=ZERO_1 | {"optimizer": ADAM})
    for _ in range(2):
        engine.backward(engine(torch.randn(1, 32, 5)))
        engine.step()
    save(engine, folder)
    first, second, *_ = from_all(with_moments(dict(model.named_parameters())))
    later = {
        name.replace("experts.0", "experts.2").replace("experts.1", "experts.3"): it for name, it in second.items()
    }
    expect(folder, later | first)


def dtensors(folder: Path) -> None:
    """FSDP over tensor parallelism, with each rank's state dicts in files of its own."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 5), nn.LayerNorm(5))
    fully_shard(
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()}), mesh=mesh["dp"]
    )
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    model(torch.randn(3, 5)).pow(3).sum().backward()
    optimizer.step()
    folder.mkdir(exist_ok=True)
    for name, state in {"model": model.state_dict(), "optim": optimizer.state_dict()}.items():
        torch.save(state, folder / f"{name}_world_size_{WORLD}_rank_{dist.get_rank()}.pt")
    whole = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    for place, state in optimizer.state_dict()["state"].items():
        whole |= {f"state/{place}/{key}": state[key].full_tensor() for key in MOMENTS}
    expect(folder, whole)


def as_safetensors(folder: Path) -> None:
    mesh = init_device_mesh("cpu", (2, 2))
    torch.manual_seed(0)
    whole = {"a.weight": torch.randn(5, 7), "b.weight": torch.randn(3, 5, 3).half(), "c.weight": torch.randn(1, 3)}
    placements = [[Shard(0), Shard(1)], [Shard(2), Shard(1)], [Shard(0), Replicate()]]
    sharded = {name: distribute_tensor(whole[name], mesh, where) for name, where in zip(whole, placements, strict=True)}
    if folder.name == "hub-shards":
        dcp.save(sharded, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True))
    else:
        writer = dcp.FileSystemWriter(folder, serialization_format=SerializationFormat.SAFETENSORS)
        dcp.save(sharded | {"step": 7}, storage_writer=writer)
    expect(folder, whole)


def megatron(folder: Path) -> None:
    """Megatron Core's GPT on two tensor- and two pipeline-parallel ranks, saved as `--ckpt-format torch` does."""
    from megatron.core import parallel_state as ranks
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    vars(torch.cuda)["current_device"] = lambda: "cpu"
    ranks.initialize_model_parallel(2, 2)
    torch.manual_seed(0)
    sizes = {"num_layers": 2, "hidden_size": 8, "ffn_hidden_size": 12, "num_attention_heads": 2}
    sizes |= {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}
    options = {"use_cpu_initialization": True, "gated_linear_unit": True, "pipeline_dtype": torch.float32}
    stage, part = ranks.get_pipeline_model_parallel_rank(), ranks.get_tensor_model_parallel_rank()
    ends = {"pre_process": stage == 0, "post_process": stage == 1, "share_embeddings_and_output_weights": True}
    torch.Tensor.cuda = lambda tensor: tensor
    model = GPTModel(TransformerConfig(**sizes, **options), get_gpt_layer_local_spec(), 10, 6, **ends)
    optimizer = adamw(model)
    sum(parameter.sin().sum() for parameter in model.parameters()).backward()
    optimizer.step()
    weights = model.state_dict_for_save_checkpoint()
    saved = {
        "args": argparse.Namespace(**sizes, swiglu=True, untie_embeddings_and_output_weights=False),
        "checkpoint_version": 3.0,
        "iteration": 1,
    }
    saved |= {"model": weights, "optimizer": optimizer.state_dict(), "rng_state": [torch.get_rng_state()[:8].clone()]}
    own = folder / "iter_0000001" / f"mp_rank_{part:02}_{stage:03}"
    own.mkdir(parents=True)
    torch.save(saved, own / "model_optim_rng.pt")
    # Its own distributed format says where each slice lies.
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

    sharded = model.sharded_state_dict()
    apply_factories(sharded)
    mine = [it for it in nested_values(sharded) if isinstance(it, ShardedTensor)]
    gathered: list = [None] * WORLD
    dist.all_gather_object(gathered, [(it.key, it.global_shape, it.global_offset, it.data.detach()) for it in mine])
    whole: dict[str, torch.Tensor] = {}
    for key, shape, offset, data in (piece for pieces in gathered for piece in pieces):
        if len(shape) > data.ndim:
            key, shape, offset = key.replace("layers.", f"layers.{offset[0]}."), shape[1:], offset[1:]
        key = key.replace("self_attention.linear_qkv.layer_norm_", "input_layernorm.")
        key = key.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")
        box = tuple(slice(at, at + size) for at, size in zip(offset, data.shape, strict=True))
        whole.setdefault(f"model/{key}", torch.empty(shape))[box] = data
    expect(folder, whole)


SAMPLES: dict[str, Callable[[Path], None]] = {
    "autotp": autotp,
    "pipeline": pipeline,
    "experts": experts,
    "dtensors": dtensors,
    "chunks": as_safetensors,
    "hub-shards": as_safetensors,
    "megatron": megatron,
}


def work(rank: int, name: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(WORLD))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29740")
    dist.init_process_group("gloo")
    deepspeed.init_distributed("gloo")
    SAMPLES[name](Path(name))


if __name__ == "__main__":
    os.chdir(HERE)
    for name in sys.argv[1:] or SAMPLES:
        shutil.rmtree(name, ignore_errors=True)
        torch.multiprocessing.start_processes(work, (name,), WORLD, start_method="fork")
