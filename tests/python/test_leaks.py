"""Rows, weights and credentials stay where they belong."""

import errno
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import ckpt_audit
import pytest
import torch
import transformers
from ckpt_audit import _folder, _safetensors
from ckpt_audit._scratch import Scratch
from huggingface_hub.utils import filter_repo_objects
from support import LanguageModel, batch, identical, manifest, step
from test_trainers import default_device, llama, rows, trainer  # noqa: F401

KILLED = """
import os, pathlib, signal, sys
from ckpt_audit._scratch import Scratch
scratch = Scratch(pathlib.Path(sys.argv[1]))
scratch.place("new").write_text("weights")
os.kill(os.getpid(), signal.SIGKILL)
"""


def uploaded(monkeypatch):
    """The files of `run` that Trainer's own call would send."""

    class Hub:
        def upload_folder(self, folder_path, ignore_patterns, **_):
            files = [str(it.relative_to(folder_path)) for it in Path(folder_path).rglob("*") if it.is_file()]
            return set(filter_repo_objects(files, ignore_patterns=ignore_patterns))

    monkeypatch.setattr(transformers.trainer, "hf_api", Hub)
    pusher = trainer(llama(), callbacks=[])
    pusher.hub_model_id, pusher.push_in_progress = "me/model", None
    pusher.save_model = pusher.create_model_card = lambda *_, **__: None
    return pusher.push_to_hub()


def fail_on_first_batch(**given):
    shifted = [{**row, "labels": [*row["labels"][1:], -100]} for row in rows()]
    with pytest.raises(ckpt_audit.AuditFailed, match="misaligned") as raised:
        trainer(llama(), shifted, **given).train()
    return raised.value


def fill_disk(monkeypatch, is_full=lambda path: True):
    write = _safetensors.write

    def write_some(path, tensors):
        write(path, tensors)
        if is_full(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(_folder, "_HELD_BYTES", 0)
    monkeypatch.setattr(_safetensors, "write", write_some)


def test_no_row_or_leftover_is_uploaded_and_a_healthy_run_removes_both(monkeypatch):
    kept = fail_on_first_batch().path
    assert subprocess.run([sys.executable, "-c", KILLED, kept], check=False).returncode == -signal.SIGKILL
    Path("run/notes.txt").touch()
    assert (kept / "rows.jsonl").exists() and len(os.listdir("run")) == 3
    assert uploaded(monkeypatch) == {"notes.txt"}

    class Look(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            assert sorted(os.listdir("run")) == ["_captured-step", "notes.txt"]

    shutil.copytree(kept, "run/captured-step")
    shutil.copytree(kept, "run/.captured-step.4711.gate")
    trainer(llama(), callbacks=[ckpt_audit.AuditCallback(), Look()]).train()
    assert os.listdir("run") == ["notes.txt"]


def test_the_steps_of_other_ranks_do_not_stop_a_run():
    kept = fail_on_first_batch().path.rename("step")
    shutil.copytree(kept, "run/_captured-step/rank-1")
    trainer(llama()).train()
    assert os.listdir("run") == []


def test_a_chosen_folder_is_kept_unless_it_would_be_uploaded():
    fail_on_first_batch(callbacks=[ckpt_audit.AuditCallback("step")])
    trainer(llama(), callbacks=[ckpt_audit.AuditCallback("step")]).train()
    assert Path("step/rows.jsonl").exists()

    pushing = trainer(llama(), callbacks=[ckpt_audit.AuditCallback("run/debug/_step")])
    pushing.args.push_to_hub = True
    with pytest.raises(ckpt_audit.AuditError, match="push_to_hub would upload"):
        pushing.train()


def test_the_scratch_folder_of_a_live_process_stays():
    scratch, model = Scratch(Path("step").resolve()), LanguageModel()
    scratch.place("new").touch()
    ckpt_audit.watch(model, torch.optim.AdamW(model.parameters()), "step").close()
    assert scratch.place("new").exists()


@pytest.mark.parametrize("file", ["weights.safetensors", "batch.safetensors", "updated.safetensors"])
def test_a_full_disk_does_not_end_a_healthy_run(monkeypatch, file):
    models = llama(), llama()
    trainer(models[0], callbacks=[]).train()
    fill_disk(monkeypatch, lambda path: path.name == file)
    trainer(models[1]).train()
    assert identical(*(list(model.parameters()) for model in models)) and os.listdir("run") == []


def test_a_disk_that_fills_does_not_hide_a_fault(monkeypatch):
    fill_disk(monkeypatch, lambda path: ".trial" not in str(path) and ".first-step" not in str(path))
    assert "No space left" in str(fail_on_first_batch()) and os.listdir("run") == []


def test_nor_does_it_hide_the_line(monkeypatch, tmp_path):
    fill_disk(monkeypatch, lambda path: tmp_path in path.parents)
    model = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(ckpt_audit.AuditFailed, match="(?s)No space left.*log at .*test_leaks.py"):
        with ckpt_audit.watch(model, optimizer, "step"):
            (model(**batch())["loss"] * 0).log().backward()
            optimizer.step()


def test_a_captured_step_holds_no_credential():
    model, secret = llama(), "s3cr3tv4lue"
    model.config.name_or_path = f"https://me:{secret}@host/model"
    model.config.update({"hub_token": secret, "remote": {"api_key": [secret]}, "image_token": "<image>"})
    optimizer = torch.optim.AdamW([{"params": model.parameters(), "source": f"s3://bucket/a?sig={secret}"}])
    with pytest.raises(OSError, match=secret), ckpt_audit.capture(model, optimizer, "step"):
        raise OSError(f"cannot fetch https://host/shard?token={secret}")
    assert not any(secret.encode() in file.read_bytes() for file in Path("step").iterdir())
    config = json.loads(Path("step/config.json").read_text())
    assert (config["_name_or_path"], config["image_token"]) == ("https://***@host/model", "<image>")
    assert manifest()["exception"] == "OSError: cannot fetch https://host/shard?***"


def test_suggested_commands_are_quoted(caplog):
    path = Path("my run; it's $(here)").resolve()
    said = str(fail_on_first_batch(callbacks=[ckpt_audit.AuditCallback(path)]))
    assert shlex.split(said.rpartition("run: ")[2]) == ["audit", str(path)]

    model = LanguageModel().half()
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(ckpt_audit.AuditFailed) as raised, ckpt_audit.watch(model, optimizer, path):
        step(model, optimizer)
    assert shlex.split(str(raised.value).rpartition("run: ")[2]) == ["audit", "replay", str(path)]

    with pytest.raises(KeyError), ckpt_audit.capture(model, None, path):
        raise KeyError
    assert shlex.split(caplog.messages[-1].split("`")[1]) == ["audit", str(path)]
