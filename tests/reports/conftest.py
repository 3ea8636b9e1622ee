"""These tests need what `cargo test` must not: published schemas, a browser and Python. `.ci/reports` runs them."""

import json
import os
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


class Project:
    """A folder to write inputs in and run commands from, with the samples under `checkpoints`."""

    def __init__(self, path):
        self.path = path
        (path / "checkpoints").symlink_to(ROOT / "checkpoints")

    def shell(self, script):
        environment = {"PATH": f"{ROOT}/target/release:{os.environ['PATH']}", "HOME": str(self.path)}
        command = ["bash", "-e", "-c", script]
        return subprocess.run(command, cwd=self.path, env=environment, capture_output=True, text=True, check=False)

    def audit(self, line):
        ran = self.shell(f"audit {line}")
        assert ran.stdout, ran.stderr
        return ran.stdout

    def copy(self, source, name):
        (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, self.path / name)

    def safetensors(self, name, scalars):
        entry = {"dtype": "F32", "shape": [1]}
        header = {key: entry | {"data_offsets": [4 * at, 4 * at + 4]} for at, key in enumerate(scalars)}
        text = json.dumps(header).encode()
        values = struct.pack(f"<{len(scalars)}f", *scalars.values())
        (self.path / name).write_bytes(struct.pack("<Q", len(text)) + text + values)


@pytest.fixture
def root():
    return ROOT


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def hostile(project):
    """The name of a NaN tensor in `hostile.safetensors`."""
    name = "h.0.\"'></title></style><img src=x onerror=alert(1)><script>alert(2)</script>&amp;]]>.weight"
    project.safetensors("hostile.safetensors", {name: float("nan"), "\x00\x1b\u202e\uffff.weight": 1e9})
    return name
