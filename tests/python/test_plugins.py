"""Plugins that are written in Python."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import ckpt_audit
import pytest
import torch
from ckpt_audit._check import find_binary

SAMPLES = Path(__file__).parents[2] / "checkpoints"
HEAD = 'import os, time\nfrom ckpt_audit.plugin import *\nRULE = Rule("rule", "A summary", "An explanation")\n'


@pytest.fixture
def audit(tmp_path):
    def run(*arguments, check=None, loading=""):
        if check is not None:
            body = textwrap.indent(textwrap.dedent(check), "    ")
            (tmp_path / "audit_plugin_my_probe.py").write_text(f"{HEAD}{loading}\ndef check(run, report):\n{body}\n")
            arguments += ("--plugin-dir", ".")
        command = [find_binary(), "--python", sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run


def seen(audit, check, *arguments):
    """What a check passes to `tell`."""
    tell = 'tell = lambda **seen: report.note(RULE, "seen", evidence=seen)\n'
    ran = audit(*arguments, "--no-builtin", "--format=json", check=tell + textwrap.dedent(check))
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)["findings"][0]["evidence"]


def test_a_new_plugin_passes_its_tests_and_reaches_the_policy_explain_and_every_report(audit, tmp_path):
    audit("plugins", "new", "my-checks", "--lang", "python")
    assert len((tmp_path / "my-checks/audit_plugin_my_checks.py").read_text().splitlines()) <= 30
    tested = subprocess.run([sys.executable, "-B", "-m", "unittest"], cwd=tmp_path / "my-checks", capture_output=True)
    assert (tested.returncode, b"Ran 3 tests" in tested.stderr) == (0, True), tested.stderr

    torch.save({"fc.bias": torch.tensor([0.0, 20.0])}, tmp_path / "a.pt")
    load = ("--plugin-dir", "my-checks")
    assert "The largest magnitude" in audit("explain", "my-checks/large-bias", *load).stdout
    assert audit("a.pt", *load, "--require", "my-checks").returncode == 0
    (tmp_path / "audit.toml").write_text('[rules."my-checks/large-bias"]\nlimit = 10\nseverity = "error"')
    for form in ["table", "json", "junit", "sarif", "html"]:
        ran = audit("a.pt", *load, "--format", form)
        assert (ran.returncode, "a bias is beyond 10 in fc.bias" in ran.stdout) == (1, True)
    assert not (tmp_path / "my-checks/__pycache__").exists()


def test_values_are_arrays_of_what_pytorch_holds(audit, tmp_path):
    torch.manual_seed(0)
    tensors = {
        "long": torch.randn(1500, 1000).bfloat16(),
        "transposed": torch.randn(3, 4).half().T,
        "ids": torch.tensor([2**60 + 1, -1]),
        "scalar": torch.tensor(float("inf")),
        "empty": torch.zeros(0, 3),
    }
    torch.save({"model": tensors, "note": [None, 1.5, "é"]}, tmp_path / "a.pt")
    check = """
        import numpy
        saved = run.files[0].metadata
        numpy.savez("got.npz", **{name: tensor.values() for name, tensor in saved["model"].items()})
        long, ids, scalar = (saved["model"][name] for name in ("long", "ids", "scalar"))
        bits = numpy.concatenate(list(long.chunks(5, 8, stored=True)))
        tell(note=saved["note"], ids=ids.values(stored=True), bits=bits, stats=[scalar.stats.pos_inf, scalar.stats.max])
    """
    bits = tensors["long"].view(torch.uint16)[0, 5:8].tolist()
    assert seen(audit, check, "a.pt") == {
        "note": [None, 1.5, "é"],
        "ids": [2**60 + 1, -1],
        "bits": bits,
        "stats": [1, "nan"],
    }
    import numpy

    for name, got in numpy.load(tmp_path / "got.npz").items():
        assert numpy.array_equal(got, tensors[name].float().numpy()), name


def test_it_sees_the_recipe_the_plan_the_history_and_the_rows(audit, tmp_path):
    rows = [{"input_ids": [at % 90] * 30, "labels": [-100] + [5] * 29, "tag": at} for at in range(5000)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    check = """
        first = next(run.rows())
        unfinished = run.rows()
        next(unfinished)
        unfinished.close()
        total = 0
        for row in run.rows():
            total += int(row.sequences[0].input_ids.sum()) + (run.tensors[0].values().size if row.number == 4000 else 0)
        global kept
        next(kept := run.rows())
        moment = next(it for it in run.tensors if it.role == "second-moment")
        tell(
            first=[first.number, first.fields["tag"], first.sequences[0].labels[:2], first.sequences[0].side],
            total=total - run.tensors[0].numel,
            rate=[run.recipe["lr"], run.settings["lr"].source, run.training],
            loading=sorted({it.loading for it in run.plan.models[0].parameters}),
            logged=any(it.name == "loss" and len(it.values) > 0 for it in run.history.series),
            owner=run.tensors[moment.parameter].role,
        )
    """
    assert seen(audit, check, SAMPLES / "healthy-run", "--data", "rows.jsonl", "--set", "lr=0.25") == {
        "first": [1, 0, [-100, 5], "single"],
        "total": sum(sum(row["input_ids"]) for row in rows),
        "rate": [0.25, "command-line", True],
        "loading": ["saved"],
        "logged": True,
        "owner": "weight",
    }


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero (audit_plugin_my_probe.py:"),
        ("os._exit(0)", "exited with code 0"),
        ("raise SystemExit(0)", "exited with code 0"),
        ("import ctypes; ctypes.string_at(8)", "SIGSEGV"),
        ("time.sleep(100)", "no progress for 5 s"),
        ("import absent_package", "--python"),
    ],
)
@pytest.mark.parametrize("is_loading", [False, True])
def test_a_fault_is_named_and_the_other_findings_stand(audit, fault, words, is_loading):
    source = {"check": "pass", "loading": fault} if is_loading else {"check": fault}
    ran = audit(SAMPLES / "broken.pth", "--format=json", "--plugin-timeout=5", **source)
    report = json.loads(ran.stdout)
    [error] = report["errors"]
    assert (ran.returncode, report["findings"][0]["rule"]) == (2, "nan-scan/non-finite")
    assert words in error and ("audit_plugin_my_probe.py" if is_loading else "broken.pth") in error


def test_misuse_is_refused_and_printing_spoils_nothing(audit):
    healthy = SAMPLES / "healthy.pth"
    ran = audit(healthy, "--format=json", check='print("hello"); report.skip(RULE, "no reason")')
    assert (ran.stderr, json.loads(ran.stdout)["skipped"][-1]) == (
        "hello\n",
        {"rule": "my-probe/rule", "reason": "no reason"},
    )
    for check, loading, words in [
        ('report.error(Rule("other", ""), "")', "", "does not declare"),
        ('run.option(RULE, "limit")', "", "does not declare the option"),
        ("input()", "", "EOFError"),
        ("pass", 'NAME = "a/b"', "must be letters and digits"),
        ("pass", "del RULE", "it needs a Rule"),
    ]:
        ran = audit(healthy, check=check, loading=loading)
        assert ran.returncode == 2 and words in ran.stderr, ran.stderr


def test_the_manuals_plugin_runs_in_the_callers_interpreter_and_under_audit_run(audit, tmp_path, monkeypatch):
    page = (SAMPLES.parent / "docs/plugins.md").read_text()
    plugin = tmp_path / "audit_plugin_manual.py"
    plugin.write_text(page.split("```python\n")[1].split("```")[0])
    for step, rows in [(1, [[0.0, 0], [0, 0]]), (2, [[0.0, 0], [0, 1], [1, 1], [1, 1]])]:
        torch.save({"fc.weight": torch.tensor(rows)}, tmp_path / f"step-{step}.pt")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        report = ckpt_audit.check(tmp_path, plugins=plugin, plugin_timeout=30, latest=True)
    said = [it.message for it in report.findings if it.rule == "manual/dead-rows"]
    assert said == ["25% of the rows of fc.weight are 0"]

    (tmp_path / "train.py").write_text(
        "import torch\nmodel = torch.nn.Embedding(4, 2, padding_idx=0)\nsgd = torch.optim.SGD(model.parameters())\n"
        "model(torch.arange(4)).sum().backward()\nsgd.step()"
    )
    ran = audit("run", "--plugin", plugin, "--", sys.executable, "train.py")
    assert "25% of the rows of weight are 0" in ran.stdout, ran.stderr
