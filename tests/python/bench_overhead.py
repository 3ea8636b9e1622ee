"""What `watch` and `capture` add to a training step, as ratios to plain steps that are taken in between."""

import argparse
import contextlib
import statistics
import tempfile
import time
from unittest import mock

import ckpt_audit
import torch
import transformers
from ckpt_audit import _folder, _safetensors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, help="keep only this many layers")
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--clip", action="store_true", help="clip gradients, as Trainer does")
    parser.add_argument("--cpu-time", action="store_true", help="time one thread's CPU use, for a busy machine")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if options.cpu_time:
        torch.set_num_threads(1)

    def clock():
        if options.device != "cpu":
            torch.accelerator.synchronize()
        return time.process_time() if options.cpu_time else time.perf_counter()

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.model.layers = model.model.layers[: options.layers]
    model.to(options.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    ids = torch.randint(model.config.vocab_size, (options.rows, options.tokens), device=options.device)

    def step(around=None):
        start = clock()
        with around or contextlib.nullcontext():
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
            if options.clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return clock() - start

    def compare(name, other, rounds):
        pairs = []
        for at in range(rounds):
            # Each goes first in turn, so that a drift in the machine's speed favours neither.
            pairs.append((step(), other()) if at % 2 else (other(), step())[::-1])
        low, median, high = statistics.quantiles([taken / plain for plain, taken in pairs], method="inclusive")
        plain = statistics.median(plain for plain, _ in pairs)
        print(
            f"{name}: {median:.3f}x a plain step of {plain:.2f} s (quartiles {low:.3f} to {high:.3f}, {rounds} pairs)"
        )

    def watched():
        with ckpt_audit.watch(model, optimizer, folder):
            step()
            return step()

    def captured():
        # Every copy and measurement is made, and only the tensors' bytes are not written.
        with mock.patch.object(_safetensors, "write"), mock.patch.object(_folder, "require_replaceable"):
            return step(ckpt_audit.capture(model, optimizer, tempfile.mkdtemp(dir=folder)))

    step(), step()
    with tempfile.TemporaryDirectory() as folder:
        compare("watch, past its first step", watched, options.rounds)
        compare("capture, writing aside", captured, max(2, options.rounds // 3))
        written = step(ckpt_audit.capture(model, optimizer, f"{folder}/step"))
        print(f"capture, with writing: {written:.2f} s")


if __name__ == "__main__":
    main()
