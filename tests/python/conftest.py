import contextlib
import json
import os
import subprocess
import sys

import pytest
import torch
from ckpt_audit._check import find_binary
from support import DEVICE


def pytest_configure(config):
    config.addinivalue_line("markers", "asserts_on_device: leaves a GPU unusable to its process")


def pytest_pyfunc_call(pyfuncitem):
    """On a GPU, a test that ends in a device-side assert gets a process of its own."""
    if DEVICE == "cpu" or "TEST_IS_ALONE" in os.environ or not pyfuncitem.get_closest_marker("asserts_on_device"):
        return None
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{pyfuncitem.path}::{pyfuncitem.name}"]
    ran = subprocess.run(command, env=os.environ | {"TEST_IS_ALONE": "1"}, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return True


@pytest.fixture(autouse=True)
def default_device():
    with contextlib.nullcontext() if DEVICE == "cpu" else torch.device(DEVICE):
        yield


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
