"""What `watch` and `capture` add to a step, and what finding a fault's line takes, as ratios to plain steps."""

import argparse
import contextlib
import resource
import statistics
import tempfile
import time
from unittest import mock

import ckpt_audit
import torch
import transformers
from ckpt_audit import _safetensors
from ckpt_audit._again.inquiry import Inquiry
from ckpt_audit._follow import wrappers
from ckpt_audit._follow.recorder import Recorder
from ckpt_audit._watch import Watch

RANDOM = {
    "tiny": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4},
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random", choices=RANDOM, help="a Llama of this size, in place of the model")
    parser.add_argument("--no-capture", action="store_true")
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
    if options.random:
        with torch.device(options.device):
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**RANDOM[options.random]))
    else:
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
        with mock.patch.object(_safetensors, "write", lambda path, _: path.touch()):
            return step(ckpt_audit.capture(model, optimizer, tempfile.mkdtemp(dir=folder)))

    def own_time():
        """The time inside the watch's own code, which two steps' difference is too noisy to show."""
        spent = []

        def timed(function):
            def wrapper(*args, **kwargs):
                start = clock()
                try:
                    return function(*args, **kwargs)
                finally:
                    spent.append(clock() - start)

            return wrapper

        places = [(Watch, "before_update"), (Watch, "after_update"), (Recorder, "_begin"), (Recorder, "_end")]
        with contextlib.ExitStack() as stack:
            for owner, name in [*places, (wrappers, "_note_pass"), (wrappers, "_note_clip")]:
                stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
            with ckpt_audit.watch(model, optimizer, folder):
                step(), spent.clear()
                whole = sum(step() for _ in range(options.rounds))
                print(f"time inside the watch: {sum(spent) / (whole - sum(spent)):.2%} of a step")

    def finding_the_line():
        """The fault is in the last operation of the backward pass, so all of the step is run again."""
        taken, find_line = [], Inquiry.find_line

        def timed(inquiry):
            start = clock()
            find_line(inquiry)
            taken.append(clock() - start)
            assert inquiry.found is not None
            raise KeyboardInterrupt

        hook = model.model.embed_tokens.register_forward_hook(lambda _, ids, x: x + (x * 0).sqrt())
        with hook, mock.patch.object(Inquiry, "find_line", timed), contextlib.suppress(KeyboardInterrupt):
            step(ckpt_audit.watch(model, optimizer, folder))
        optimizer.zero_grad()
        return taken[0]

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    for _ in range(4):
        step()
    plain_peak = peak()
    with tempfile.TemporaryDirectory() as folder:
        compare("watch, past its first step", watched, options.rounds)
        print(f"peak memory of the host: {peak() / plain_peak:.3f}x that of plain steps")
        own_time()
        compare("finding the line", finding_the_line, max(2, options.rounds // 3))
        if not options.no_capture:
            compare("capture, writing aside", captured, max(2, options.rounds // 3))


if __name__ == "__main__":
    main()
