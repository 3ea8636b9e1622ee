"""Two processes over gloo. One pair runs everything, since starting it takes seconds."""

import os
from datetime import timedelta
from pathlib import Path

import ckpt_audit
import pytest
import torch
from support import Apply, LanguageModel, alarms, batch, blamed, first_non_finite, identical, state_of, step
from torch import distributed
from torch.nn.parallel import DistributedDataParallel


def prepared():
    torch.manual_seed(0)
    model = LanguageModel()
    model.layers[0].mlp.append(Apply(lambda x: x + (x * 0).sqrt() if len(x) == 2 else x))
    return DistributedDataParallel(model), torch.optim.AdamW(model.parameters())


def on_each_rank(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    meeting = Path("meeting").absolute().as_uri()
    distributed.init_process_group("gloo", meeting, timedelta(seconds=120), world_size=2, rank=rank)
    model, optimizer = prepared()
    step(model, optimizer, batch(rank))
    alone = state_of(model, optimizer)

    model, optimizer = prepared()
    with ckpt_audit.capture(model, optimizer, "healthy"):
        step(model, optimizer, batch(rank))
    assert identical(alone, state_of(model, optimizer))

    ckpt_audit.watch(model, optimizer, "step")
    step(model, optimizer, batch(rank))
    with pytest.raises(ckpt_audit.AuditFailed, match="step 1 went wrong"):
        step(model, optimizer, {name: it[rank:] for name, it in batch().items()})
    assert all(parameter.isfinite().all() for parameter in model.parameters())

    from ckpt_audit._callback import _on_first_rank
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with pytest.raises(ckpt_audit.AuditFailed, match="first-non-finite") as raised:
        _on_first_rank(lambda: ckpt_audit.check("step/rank-0").raise_if_failed())
    assert raised.value.report.findings

    sharded = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(ckpt_audit.AuditError, match="FSDP is not supported"):
        ckpt_audit.capture(sharded, None, "sharded")
    distributed.barrier()
    distributed.destroy_process_group()


def test_each_rank_writes_its_own_folder(replay):
    torch.multiprocessing.spawn(on_each_rank, nprocs=2)
    assert sorted(os.listdir("healthy")) == ["rank-0", "rank-1"]
    report = ckpt_audit.check("healthy")
    assert alarms(report) == [] and len(report.json["checkpoints"]) == 2
    assert blamed("step/rank-1") == ("backward", "layers.0.mlp.4")
    assert "another rank" in first_non_finite("step/rank-0").fix
    assert "rank-0" in replay(code=2, path="healthy")
    assert replay(code=0, path="healthy/rank-1")["captured"]["replayed"] == ["optimizer"]
