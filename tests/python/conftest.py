import json
import subprocess

import pytest
import torch
from ckpt_audit._check import find_binary


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def replay():
    """Runs `audit replay`, checks the exit code, and returns the JSON report or, for code 2, the error."""

    def run(*arguments, code, path="step"):
        ran = subprocess.run(
            [find_binary(), "replay", path, "--format=json", *arguments], capture_output=True, text=True
        )
        assert ran.returncode == code, ran.stdout + ran.stderr
        return ran.stderr if code == 2 else json.loads(ran.stdout)

    return run
