"""Replay on the GPU: against the CPU on every sample, and against PyTorch on the same GPU."""

import json
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from machine import ROOT, Machine, Ran, Result, Word, judged
from safetensors import safe_open
from safetensors.torch import load_file, save_file

COMMANDS = (ROOT / "tests/gpu/samples.txt").read_text().splitlines()
RECIPES = [
    "model=base dtype=float32 lr=1e-4",
    "model=base dtype=float16 lr=1e-4",
    "model=base dtype=bfloat16 lr=1e-4 attention=eager fused=true",
    "model=base dtype=float32 lr=1e-4 autocast=bfloat16",
    "model=base dtype=float32 lr=1e-4 autocast=float16 loss_scale=1024",
    "model=adapter dtype=float32 lr=1e-4",
    "model=adapter dtype=bfloat16 lr=1e-4",
]
SMALL = {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 2, "vocab_size": 1000, "length": 48}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2}


def tolerance(settings: dict[str, Any]) -> float:
    """Sums are ordered differently on a GPU, so results may be a few roundings apart in the narrowest dtype."""
    dtypes = [settings.get(key) for key in ("dtype", "trainable_dtype", "autocast")]
    return 4 * 2**-7 if "bfloat16" in dtypes else 4 * 2**-10 if "float16" in dtypes else 1e-4


def step_differences(run: Any, wanted: list[Any]) -> Iterator[str]:
    # In half precision one different rounding changes an update outright, so later steps need only be as finite.
    rounds_updates = run["settings"].get("trainable_dtype") in ("float16", "bfloat16")
    for index, (own, theirs) in enumerate(zip(run["steps"], wanted, strict=True)):
        for key in [key for key in ("loss", "grad_norm") if theirs.get(key) is not None]:
            got, want = float(own[key]), float(theirs[key])
            if math.isfinite(got) and math.isfinite(want):
                is_near = math.isclose(got, want, rel_tol=tolerance(run["settings"])) or (index and rounds_updates)
            else:
                is_near = math.isfinite(got) == math.isfinite(want)
            if not is_near:
                yield f"step {index} has {key} {got}, not {want}"


def outcome(report: Any) -> list[Any]:
    """Where each run broke, what became of each fix, and how much of a captured update is PyTorch's."""
    runs = [report["baseline"], *report["fixes"]]
    faults = [[(run["first_non_finite"] or {}).get(key) for key in ("step", "phase", "site")] for run in runs]
    return [faults, [(fix["change"], fix["verdict"]) for fix in report["fixes"]], report["captured"]]


def row_of(row: Any) -> dict[str, Any]:
    sides = ["chosen_", "rejected_"] if len(row["sequences"]) == 2 else [""]
    columns = {} if row["label"] is None else {"label": row["label"]}
    for side, (ids, labels) in zip(sides, row["sequences"], strict=True):
        columns |= {f"{side}input_ids": ids, f"{side}labels": labels}
    return columns


def unpack(fixture: Path, folder: Path) -> list[Word]:
    """Lays out one of the crate's fixtures as a user's files, and gives the arguments that replay them."""
    with safe_open(fixture, "pt") as file:
        about = json.loads(file.metadata()["about"])
    tensors = load_file(fixture)

    def save(prefix: str, path: Path, config_name: str, config: Any) -> None:
        path.parent.mkdir(parents=True)
        own = {key: value for key, value in tensors.items() if key.startswith(prefix)}
        names = {key: key.removeprefix(prefix).replace(".modules_to_save", "").replace(".default", "") for key in own}
        save_file({names[key]: value for key, value in own.items()}, path)
        path.with_name(config_name).write_text(json.dumps(config))

    save("weight/", folder / "base/model.safetensors", "config.json", about["config"])
    arguments: list[Word] = [folder / "base"]
    if about["adapter"]:
        config = {"peft_type": "LORA", **about["adapter"]}
        save("adapter/", folder / "adapter/adapter_model.safetensors", "adapter_config.json", config)
        arguments = [folder / "adapter", "--base", folder / "base"]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row_of(row)) + "\n" for row in about["rows"]))
    settings = [f"--set={key}={str(value).lower()}" for key, value in about["recipe"].items() if key != "framework"]
    return [*arguments, "--data", folder / "rows.jsonl", "--steps", str(len(about["losses"])), *settings]


def primitives(machine: Machine) -> Iterator[Result]:
    """This first run also has the driver compile the kernels."""
    ran = machine.audit(machine.gpu, "self-test")
    report = json.loads(ran.stdout) if ran.stdout else {"errors": [ran.stderr], "kernels": [], "cases": 0}
    detail = f"{len(report['kernels'])} kernels in {report['cases']} cases as on the CPU, in {ran.seconds:.1f} s"
    yield judged("primitives", report["errors"], detail)


def agreement(machine: Machine) -> Iterator[Result]:
    cases: dict[str, list[Word]] = {sample: [*sample.split()] for sample in COMMANDS}
    for fixture in sorted((ROOT / "core/replay/fixtures").glob("*.safetensors")):
        # UIE's fixture is in Paddle's layout, which its samples cover.
        if fixture.stem != "uie":
            cases[fixture.name] = unpack(fixture, machine.scratch / "fixtures" / fixture.stem)

    def compare(name: str) -> Result:
        try:
            devices = machine.gpu, "cpu"
            got, wanted = (machine.audit(device, "replay", *cases[name]).report for device in devices)
        except RuntimeError as error:
            return judged(f"replay {name}", [str(error)], "")
        faults = list(step_differences(got["baseline"], wanted["baseline"]["steps"]))
        faults += [f"it ends in {outcome(got)}, not {outcome(wanted)}"] * (outcome(got) != outcome(wanted))
        faults += [f"it ran on {got['device']}"] * (got["device"] != machine.gpu)
        return judged(f"replay {name}", faults, "as on the CPU")

    with ThreadPoolExecutor(2 if machine.rehearses else 6) as pool:
        results = list(pool.map(compare, cases))
    yield from (result for result in results if result.status != "ok")
    if agreed := sum(result.status == "ok" for result in results):
        yield Result("ok", "replay", f"{agreed} of {len(results)} samples as on the CPU")
    chosen = machine.audit("auto", "replay", *cases[COMMANDS[0]]).report["device"]
    yield judged("replay with --device auto", ["it ran on the CPU"] * (chosen == "cpu"), f"it ran on {chosen}")


def replay_recipe(machine: Machine, folder: Path, recipe: str) -> Ran:
    """What `reference.py train` does."""
    model, *settings = recipe.split()
    paths: list[Word] = (
        [folder / "adapter", "--base", folder / "base"] if model == "model=adapter" else [folder / "base"]
    )
    options = {"steps": "3", "batch_size": "2"} | dict(setting.split("=") for setting in settings)
    flags = ["--steps", options.pop("steps"), *(f"--set={key}={value}" for key, value in options.items())]
    return machine.audit(machine.gpu, "replay", *paths, "--data", folder / "rows.jsonl", *flags)


def against_pytorch(machine: Machine) -> Iterator[Result]:
    folder = machine.scratch / "small"
    assert machine.pytorch("make", folder, json.dumps(SMALL | HEADS)).report == {}
    with ThreadPoolExecutor(1 if machine.rehearses else 4) as pool:
        runs = pool.map(lambda recipe: replay_recipe(machine, folder, recipe).report["baseline"], RECIPES)
        for recipe, wanted, run in zip(RECIPES, machine.pytorch("train", folder, *RECIPES).report, runs, strict=True):
            own, theirs = (" ".join(f"{float(step['loss']):.4f}" for step in it) for it in (run["steps"], wanted))
            yield judged(recipe, list(step_differences(run, wanted)), f"losses {own}; PyTorch {theirs}")
