"""Two processes over gloo, under DDP, FSDP and DeepSpeed."""

import contextlib
import os

import ckpt_audit
import pytest
import torch
from ranks_cases import WAYS, on_each_rank
from support import FIRST, alarms, first_non_finite, fixes, line_of, manifest


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("ranks")):
        torch.multiprocessing.spawn(on_each_rank, nprocs=2)
        return os.getcwd()


@pytest.mark.parametrize("way", WAYS)
def test_each_rank_captures_its_own_part(folder, way):
    report = ckpt_audit.check(f"{folder}/{way}/first")
    assert alarms(report) == [] and len(report.json["checkpoints"]) == 2


@pytest.mark.parametrize("step", ["step", "captured"])
@pytest.mark.parametrize("way", WAYS)
def test_the_rank_at_fault_comes_first_with_its_line_and_a_fix(folder, way, step, replay):
    path = f"{folder}/{way}/{step}"
    report = ckpt_audit.check(path)
    first = next(it for it in report.findings if it.rule == FIRST)
    assert "rank-1" in first.checkpoint and line_of(first.evidence["source"]).endswith("# at fault")
    assert "rank-1" in report.findings[0].checkpoint
    assert first.evidence["site"] in ("blocks.0", "blocks.1") and first.evidence["rows"] == [2]
    assert list(fixes(replay(code=1, path=path)).items())[-1] == ("drop_rows=2", "confirmed")
    assert "left_out" not in manifest(f"{path}/rank-1")


@pytest.mark.parametrize("way", WAYS)
def test_the_fix_starts_from_the_runs_own_weights_and_moments(folder, way):
    """Every way trains alike, so the gathered state gives the loss after the update that DDP's own does."""
    (own, wanted) = (manifest(f"{folder}/{it}/step/rank-1")["trials"][-1] for it in (way, "ddp"))
    is_half = way in ("fsdp-2-mixed", "zero-2", "zero-2-float16", "zero-3")
    sizes = [it["reference"]["sums"]["others"][1] for it in (own, wanted)]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.05 if is_half else 1e-3)
    assert own["loss_after"] == pytest.approx(wanted["loss_after"], rel=0.1 if is_half else 1e-3)


@pytest.mark.parametrize("way", WAYS)
def test_a_model_too_large_to_gather_still_gets_its_forward_fault_named(folder, way):
    path = f"{folder}/{way}/large/rank-1"
    assert first_non_finite(path).evidence["site"] == "input"
    assert "fixes" in manifest(path)["left_out"][0]


def test_a_rank_that_is_alone(folder):
    assert "did not stop" in manifest(f"{folder}/raised/rank-1")["left_out"][0]
    assert first_non_finite(f"{folder}/alone/step/rank-1").evidence["op"] == "mean"
    assert os.listdir(f"{folder}/alone/first") == ["rank-0"]
