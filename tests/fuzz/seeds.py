"""Writes each fuzz target's first corpus, from the project's samples and from a few inputs spelled out here."""

import hashlib
import json
import pickle
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
STACKS = ROOT / "tests/support/stacks"
SYNTAXES = [".sh", ".py", ".yaml", ".toml", ".json"]
CONFIGS = [
    "LR=${LR:-1e-4}\nread -r -d '' cmd <<EOF\na.py --lr $LR \\\n --fp16\nEOF\n"
    'a=(--bf16)\nx $cmd "${a[@]}" | tee `b`\n',
    'lr = 1e-4 * 2\nclass C:\n  fp16: bool = True\noptimizer = dict(opt="adamW", lr=-lr, betas=[0.9, 0.99])\n',
    "base: &b\n  lr: 1e-4\n  betas: [0.9, 0.95]\ntrain:\n  <<: *b\n  bf16: auto\n  l:\n  - {a: ~}\n",
    '[optimizer]\nlr = 1e-4\nname = "AdamW"\n[[a.b]]\nc = {d = [1, 2]}\n',
    '{// c\n"fp16": {"enabled": "auto"}, "optimizer": {"type": "AdamW", "params": {"lr": 1e-4,}}}',
]


def pickle_in(path: Path) -> bytes:
    with zipfile.ZipFile(path) as archive:
        return archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))


def config() -> Iterator[bytes]:
    for choice, (extension, text) in enumerate(zip(SYNTAXES, CONFIGS, strict=True)):
        yield bytes([choice]) + text.encode()
        yield from (bytes([choice]) + path.read_bytes() for path in ROOT.glob(f"checkpoints/*/*{extension}"))


def rows() -> Iterator[bytes]:
    yield from (path.read_bytes()[:700] for path in ROOT.glob("checkpoints/**/*.jsonl"))
    yield b'[{"input_ids": [1, 2]},\r\n{"text": "a\\"}"}]'
    yield b'{\n "labels": [-100, 1.0]\n}\n{\n}'
    yield '{"text": "\U0001f600"}\n# c\n'.encode("utf-16")


def file() -> Iterator[bytes]:
    for path in [*ROOT.glob("checkpoints/formats/*.p*"), ROOT / "checkpoints/healthy.pth", *STACKS.glob("single/*")]:
        yield bytes([path.suffix.startswith(".pd")]) + path.read_bytes()
        if path.suffix == ".npy":
            yield b"\x03" + path.read_bytes()
        elif path.suffix != ".npz" and zipfile.is_zipfile(path):
            yield b"\x02" + pickle_in(path)
    yield b"\x00" + pickle.dumps({"long": bytes(range(256)) * 17}, protocol=2)
    # A GGUF with an array of one string, and a tensor of one Q4_K block.
    settings = struct.pack("<Q1sIIQQ1s", 1, b"a", 9, 8, 1, 1, b"b") + struct.pack(
        "<Q17sII", 17, b"general.alignment", 4, 2
    )
    listed = struct.pack("<Q8sIQQIQ", 8, b"a.weight", 2, 256, 1, 12, 0)
    yield b"\x00GGUF" + struct.pack("<IQQ", 3, 1, 2) + settings + listed + bytes(range(200))
    tensor = {"dtype": "BF16", "shape": [4, 4], "data_offsets": [0, 32]}
    header = {"__metadata__": {"a": "b"}, "a.weight": tensor, "a.weight.absmax": tensor | {"data_offsets": [32, 64]}}
    yield b"\x04" + json.dumps(header).encode()
    yield b"\x05" + json.dumps({"weight_map": {"a": "./model-00001-of-00002.safetensors", "b": "../a"}}).encode()


def ranks() -> Iterator[bytes]:
    files = (path for path in STACKS.glob("[!_]*/**/*") if path.is_file() and path.name != "latest")
    for choice, path in enumerate(sorted((path for path in files if path.parent.name != "single"), key=str)):
        yield bytes([choice]) + (pickle_in(path) if path.suffix == ".pt" else path.read_bytes())


def log() -> Iterator[bytes]:
    yield b'\x00{"log_history": [{"loss": NaN, "step": 1, "epoch": 0.5}, {"eval_loss": 2, "step": 1}]}'
    yield b'\x00{"train": {"loss": 1}, "epoch": 0, "iter": "9/10"}\n{"lr": 1e-4, "epoch": 1, "iter": 0}\n'
    yield b"\x00epoch,step,train_loss\r\n0,4,2.5\r\n1,,nan\r\n"
    # Step 3, with a summary whose one value has the tag `loss` and the float 2.
    yield b"\x01\x10\x03\x2a\x0d\x0a\x0b\x0a\x04loss\x15\x00\x00\x00\x40"


if __name__ == "__main__":
    for target in (config, rows, file, ranks, log):
        folder = HERE / "corpus" / target.__name__
        folder.mkdir(parents=True, exist_ok=True)
        for seed in target():
            (folder / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
