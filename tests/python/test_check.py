"""`check`, which must work where PyTorch is not installed. So this file uses nothing from conftest.py."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import ckpt_audit
import pytest

SAMPLES = Path(__file__).parents[2] / "checkpoints"


def test_findings_are_typed():
    report = ckpt_audit.check(SAMPLES / "broken.pth")
    (finding,) = report.findings
    assert (finding.rule, finding.severity, finding.tensors) == ("nan-scan/non-finite", "error", ["model/3.weight"])
    assert finding.evidence["nan"] == 1 and finding.checkpoint.endswith("broken.pth") and finding.message in str(report)
    assert [skipped.rule for skipped in report.skipped] == ["label-mask"]
    with pytest.raises(ckpt_audit.AuditFailed, match="1 NaN value") as raised:
        report.raise_if_failed()
    assert pickle.loads(pickle.dumps(raised.value)).report == report
    ckpt_audit.check(SAMPLES / "healthy.pth", SAMPLES / "captured-healthy").raise_if_failed()


def test_options_reach_the_command(tmp_path):
    model = SAMPLES / "tiny-llama"
    planned = {
        "settings": {"dtype": "float16", "optimizer": "adamw", "eps": 1e-6, "fused": False, "betas": (0.9, 0.95)}
    }
    assert ckpt_audit.check(model, **planned).passed
    assert not ckpt_audit.check(model, **planned, fail_on="warning").passed
    assert not ckpt_audit.check(model, config=SAMPLES / "half-adamw/train.sh", device="cpu").passed

    assert ckpt_audit.check(model, data=SAMPLES / "train.jsonl", require=["label-mask"]).passed
    with pytest.raises(ckpt_audit.AuditError, match="label-mask") as raised:
        ckpt_audit.check(model, require="label-mask")
    assert not raised.value.report.passed

    (tmp_path / "gate.toml").write_text('fail_on = "warning"')
    assert not ckpt_audit.check(model, **planned, policy=tmp_path / "gate.toml").passed
    assert ckpt_audit.check(model, **planned, policy=False).json["policy"] is None


@pytest.mark.parametrize("name", ["replay", "--help", "a b é.pth"])
def test_any_name_is_a_path(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SAMPLES / "broken.pth", name)
    assert [finding.file for finding in ckpt_audit.check(name).findings] == [name]


def test_a_job_that_cannot_be_done_raises(monkeypatch):
    with pytest.raises(ckpt_audit.AuditError, match="absent.pth: No such file"):
        ckpt_audit.check("absent.pth")
    with pytest.raises(ckpt_audit.AuditError, match="did you mean lr"):
        ckpt_audit.check(SAMPLES / "healthy.pth", settings={"learning_rate": 1})
    monkeypatch.setenv("AUDIT_BINARY", "/absent/audit")
    with pytest.raises(ckpt_audit.AuditError, match="cannot run /absent/audit"):
        ckpt_audit.check(SAMPLES / "healthy.pth")


def test_a_later_release_may_add_fields(tmp_path, monkeypatch):
    finding = {"rule": "a/b", "severity": "note", "message": "\x1b[2J", "added": 1}
    report = {"findings": [finding], "skipped": [{"rule": "a", "reason": "b", "added": 1}], "added": 1}
    binary = tmp_path / "audit"
    binary.write_text(f"#!{sys.executable}\nprint({json.dumps(report)!r})")
    binary.chmod(0o755)
    monkeypatch.setenv("AUDIT_BINARY", str(binary))
    checked = ckpt_audit.check("anything")
    assert checked.json == report and "\\x1b[2J" in str(checked)


def test_nothing_but_capturing_needs_pytorch():
    script = "import sys; sys.modules['torch'] = None; from ckpt_audit import *; print(check(sys.argv[1]).passed)"
    script += "; from ckpt_audit import capture"
    ran = subprocess.run([sys.executable, "-c", script, SAMPLES / "healthy.pth"], capture_output=True, text=True)
    assert ran.stdout == "True\n" and "ckpt_audit.capture needs torch" in ran.stderr
