import json
import os
from pathlib import Path

import jsonschema
import pytest
import xmlschema

HALF = "--config checkpoints/half-adamw/train.sh --data checkpoints/train.jsonl"
JUDGED = [
    "checkpoints",
    "checkpoints/half-adamw --latest",
    "checkpoints/healthy-run absent",
    "hostile.safetensors",
    "hostile.safetensors --policy known.toml",
    f"replay checkpoints/tiny-llama {HALF} --steps 2",
    f"replay checkpoints/tiny-llama {HALF} --fix dtype=float32 --fix autocast=float16 --fix loss_scale=dynamic",
    "replay checkpoints/healthy.pth --data checkpoints/train.jsonl",
]
LISTED = {
    "inspect checkpoints/formats checkpoints/healthy-run": "inspect",
    "inspect checkpoints/tiny-llama --data checkpoints/train.jsonl": "row",
    "diff checkpoints/half-adamw/checkpoint-3 checkpoints/tiny-llama": "diff",
    "explain nan-scan": "explain",
    "plugins": "plugins",
    "plugins new my-checks": "new_plugin",
    "checkpoints/healthy.pth --part 0/2 --parts parts": "part",
}

pytestmark = pytest.mark.usefixtures("hostile")


@pytest.fixture(autouse=True)
def _policy(project):
    (project.path / "known.toml").write_text("ignore = ['odd-dtype']\nallow = [{rule = 'non-finite', reason = '<&>'}]")


def closed(node, definitions):
    """The schema with no room for later fields, so that one which it does not describe is an error."""
    if isinstance(node, list):
        return [closed(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    node = dict(node)
    for base in node.pop("allOf", []):
        inherited = definitions[base["$ref"].rpartition("/")[2]]
        node["properties"] = inherited["properties"] | node["properties"]
        node["required"] = inherited["required"] + node["required"]
    closing = {"additionalProperties": False} if "required" in node else {}
    return {key: closed(value, definitions) for key, value in node.items()} | closing


@pytest.mark.parametrize("line", [*JUDGED, *LISTED])
def test_json_is_what_its_schema_describes(project, root, line):
    kind = LISTED.get(line, "replay" if line.startswith("replay") else "check")
    assert_described(root, project.audit(f"{line} --format json"), kind)


def test_the_self_test_is_what_its_schema_describes(project, root):
    driver = root / "target/release/deps/stand-in"
    ran = project.shell(
        f"{root}/tests/gpu/stand-in/build {driver}; LD_LIBRARY_PATH={driver} audit self-test --format json"
    )
    assert_described(root, ran.stdout, "self_test")


def assert_described(root, text, kind):
    schema = json.loads((root / "docs/report.schema.json").read_text())
    document = json.loads(text, parse_constant=pytest.fail)
    jsonschema.validate(document, schema)
    jsonschema.validate(document, {"$ref": f"#/$defs/{kind}", "$defs": closed(schema["$defs"], schema["$defs"])})


@pytest.mark.parametrize("line", JUDGED)
def test_sarif_is_valid(project, line):
    schema = json.loads(Path(os.environ["SARIF_SCHEMA"]).read_text())
    document = json.loads(project.audit(f"{line} --format sarif"))
    jsonschema.validate(document, schema, format_checker=jsonschema.FormatChecker())
    (run,) = document["runs"]
    assert {result["ruleId"] for result in run["results"]} <= {rule["id"] for rule in run["tool"]["driver"]["rules"]}


@pytest.mark.parametrize("line", JUDGED)
def test_junit_is_valid(project, line):
    xmlschema.validate(project.audit(f"{line} --format junit"), os.environ["JUNIT_SCHEMA"])
