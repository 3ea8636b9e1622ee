"""Each `shell-session` block of the manual prints what it shows. `...` stands for anything, and lines may wrap."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from ckpt_audit._check import find_binary

ROOT = Path(__file__).parents[2]
BLOCKS = {}
for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
    for command, shown in re.findall(r"```shell-session\n\$ (.*)\n([^\0]*?)\n```", page.read_text()):
        BLOCKS.setdefault(command, []).append(shown)


@pytest.mark.parametrize("command", BLOCKS)
def test_the_manual_shows_real_output(command):
    Path("audit").symlink_to(find_binary())
    path = os.pathsep.join([os.getcwd(), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {key: value for key, value in os.environ.items() if key != "COLUMNS"} | {"PATH": path}
    ran = subprocess.run(command, shell=True, cwd=ROOT, env=environment, capture_output=True, text=True)
    for part in (part for shown in BLOCKS[command] for part in shown.split("...")):
        assert " ".join(part.split()) in " ".join(ran.stdout.split()), ran.stdout + ran.stderr
