"""`audit replay --engine torch` and `both`, against transformers, TRL and the native engine."""

import json
import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from ckpt_audit._check import find_binary
from support import DEVICE, fixes, line_of
from test_loading import tiny

SAMPLES = Path(__file__).parents[2] / "checkpoints"
LLAMA = [SAMPLES / "tiny-llama", "--data", SAMPLES / "train.jsonl", "--set", "batch_size=2"]
# A few of each kind by default. TEST_FAMILIES=all sweeps the rest.
SOME = "gpt_oss mamba llava bart".split()
NATIVE = "gemma gemma2 gemma3 gemma3_text glm glm4 mixtral phi3 qwen2_moe qwen3_moe smollm3 t5".split()
OTHERS = """
    bloom codegen cohere cohere2 deepseek_v3 exaone4 falcon falcon_mamba glm4_moe gpt2 gpt_bigcode gpt_neox gptj
    granite granitemoe helium jamba lfm2 llama llama4_text ministral mistral mistral3 mpt mt5 nemotron olmo olmo2
    olmo3 olmoe opt pegasus persimmon phi phimoe qwen2 qwen3 qwen3_next seed_oss stablelm starcoder2 xglm
""".split()
# What shrinking a config leaves unfit.
CHANGES = {"codegen": {"rotary_dim": 4}, "gptj": {"rotary_dim": 4}, "ministral": {"head_dim": 8}}
CHANGES |= {
    "nemotron": {"num_key_value_heads": 2, "head_dim": 8},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
}
CHANGES |= {"deepseek_v3": {"head_dim": 8, "qk_rope_head_dim": 8, "num_key_value_heads": 4, "num_attention_heads": 4}}


@pytest.fixture(autouse=True)
def default_device():
    """The models are only saved here."""


def replay(*arguments, code, engine="torch", environment=None):
    command = [find_binary(), "replay", *arguments, "--format=json", "--python", sys.executable, "--engine", engine]
    device = "cpu" if engine == "native" else DEVICE
    ran = subprocess.run([*command, "--device", device], capture_output=True, text=True, env=environment)
    assert ran.returncode == code, ran.stderr or json.loads(ran.stdout)["comparison"]
    return ran.stderr if code == 2 else json.loads(ran.stdout)


def figures(run):
    return [it[key] for it in run["steps"] for key in ("loss", "grad_norm")] + [run["loss_after"]]


def write_rows(rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ["--data", "rows.jsonl", "--set", f"batch_size={len(rows)}"]


def own_figures(model, batch, lr=1e-3):
    """One step of AdamW by transformers itself."""
    optimizer = torch.optim.AdamW(model.eval().parameters(), lr=lr)
    loss = model(**batch).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([it.grad for it in model.parameters() if it.grad is not None])
    optimizer.step()
    return [loss.item(), norm.item(), model(**batch).loss.item()]


def saved(model_type):
    model = tiny(model_type, **CHANGES.get(model_type, {}))
    if model.config.is_encoder_decoder:
        model.config.decoder_start_token_id = 0
    model.save_pretrained("model")
    return type(model).from_pretrained("model")


@pytest.mark.parametrize("model_type", SOME + NATIVE + OTHERS * (os.environ.get("TEST_FAMILIES") == "all"))
def test_a_step_is_that_of_transformers(model_type):
    model = saved(model_type)
    ids = torch.randint(3, 20, (2, 8))
    labels = ids[:, :5].clone() if model.config.is_encoder_decoder else ids.masked_fill(torch.arange(8) < 2, -100)
    rows = [{"input_ids": one, "labels": other} for one, other in zip(ids.tolist(), labels.tolist(), strict=True)]
    engine = "both" if model_type in NATIVE else "auto" if model_type in SOME else "torch"
    report = replay("model", *write_rows(rows), code=0, engine=engine)
    wanted = own_figures(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels})
    assert report["engine"] == engine.replace("auto", "torch")
    assert figures(report["baseline"]) == pytest.approx(wanted, rel=1e-4)


def test_an_encoder_and_its_decoder_are_padded_alike_by_both_engines():
    saved("t5")
    rows = write_rows(
        [{"input_ids": [3, 4, 5], "labels": [6, 7, 8, 9, 1]}, {"input_ids": [5, 6, 7, 8], "labels": [9, 1]}]
    )
    assert replay("model", *rows, code=0, engine="both")["comparison"]["largest_difference"] < 1e-4


def test_a_classifier_takes_its_rows_labels():
    config = transformers.BertConfig(
        vocab_size=30, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, num_labels=3
    )
    model = transformers.BertForSequenceClassification(config)
    model.save_pretrained("model")
    ids, labels = torch.randint(1, 30, (2, 6)), torch.tensor([2, 0])
    rows = [{"input_ids": row, "label": label} for row, label in zip(ids.tolist(), labels.tolist(), strict=True)]
    wanted = own_figures(model, {"input_ids": ids, "labels": labels})
    assert figures(replay("model", *write_rows(rows), code=0, engine="both")["baseline"]) == pytest.approx(
        wanted, rel=1e-4
    )


@pytest.mark.parametrize(
    "arguments",
    [
        [*LLAMA, "--steps=2", "--set=grad_accum=2", "--set=loss_reduction=step", "--set=max_grad_norm=0.5"],
        [SAMPLES / "lora-run", "--base", LLAMA[0], *LLAMA[1:]],
        [SAMPLES / "healthy-run", *LLAMA[1:]],
        [LLAMA[0], "--data", SAMPLES / "kto/train.jsonl", "--set=batch_size=4", "--set=loss=kto", "--steps=2"],
        [SAMPLES / "uie/model", "--config", SAMPLES / "uie/train.sh", "--data", SAMPLES / "uie/train.txt"],
        [*LLAMA, "--set=label_smoothing=0.2", "--set=warmup=2", "--set=amsgrad=true"],
        [*LLAMA, "--set=packing=bfd", "--set=max_length=128", "--set=loss_type=dft"],
    ],
    ids=["accumulated", "saved adapter", "resumed", "kto", "uie", "smoothed", "packed"],
)
def test_the_engines_agree(arguments):
    report = replay(*arguments, code=0, engine="both")
    comparison = report["comparison"]
    assert comparison["parted"] is None and comparison["compared"] > 60 and comparison["largest_difference"] < 1e-4
    assert figures(comparison["pytorch"]) == pytest.approx(figures(report["baseline"]), rel=1e-4)


PLANTED = {
    "silu": ("F.silu", "real(x, *a, **k) * 1.02", ("model.layers.0.mlp.act_fn", "output")),
    "attention": (
        "F.scaled_dot_product_attention",
        "real(x * 2, *a, **k)",
        ("model.layers.0.self_attn.o_proj", "input"),
    ),
    "backward": (
        "F.silu",
        "real(x, *a, **k) * 1.1 - real(x).detach() * 0.1",
        ("model.layers.1.mlp.gate_proj", "gradient"),
    ),
}


@pytest.mark.parametrize("kernel", PLANTED)
def test_a_planted_kernel_is_named(kernel):
    function, wrong, wanted = PLANTED[kernel]
    Path("plant").mkdir()
    code = f"import torch.nn.functional as F\nreal = {function}\n{function} = lambda x, *a, **k: {wrong}\n"
    Path("plant/sitecustomize.py").write_text(code)
    report = replay(*LLAMA, code=1, engine="both", environment=os.environ | {"PYTHONPATH": "plant"})
    parted = report["comparison"]["parted"]
    assert (parted["site"], parted["what"]) == wanted and report["baseline"]["first_non_finite"] is None


def test_a_float16_overflow_is_named_at_its_line_and_a_fix_is_proven():
    model = saved("gemma3_text")
    model.model.layers[0].post_feedforward_layernorm.weight.data.fill_(6e4)
    model.save_pretrained("model")
    rows = [{"input_ids": [3, 4, 5, 6], "labels": [3, 4, 5, 6]}]
    report = replay("model", *write_rows(rows), "--set=dtype=float16", "--set=lora_r=2", code=1)
    fault = report["baseline"]["first_non_finite"]
    assert fault["site"].endswith("layers.0.post_feedforward_layernorm") and "65504" in fault["cause"]
    assert "type_as" in line_of(fault["source"]) and list(fixes(report).values())[-1] == "confirmed"


def test_the_search_gives_the_native_engines_verdicts():
    arguments = [*LLAMA[:3], "--config", SAMPLES / "half-adamw/train.sh"]
    assert fixes(replay(*arguments, code=1)) == fixes(replay(*arguments, code=1, engine="native"))


def test_trls_losses_and_pefts_adapters():
    model = transformers.AutoModelForCausalLM.from_pretrained(LLAMA[0])
    pairs = write_rows([{"prompt": "What colour is the door?", "chosen": " The door is red.", "rejected": " red"}] * 2)
    Path("ipo.yaml").write_text("loss_type: ipo\nbeta: 0.25\nlearning_rate: 0.001\n")
    report = replay(LLAMA[0], *pairs, "--config=ipo.yaml", code=0, engine="auto")
    # The policy is its own reference at first, which leaves (1 / 2 beta) squared.
    assert report["baseline"]["steps"][0]["loss"] == pytest.approx(4) and report["baseline"]["loss_after"] < 4

    config = peft.LoraConfig(
        r=2, use_dora=True, init_lora_weights=False, target_modules=["q_proj"], task_type="CAUSAL_LM"
    )
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained("dora")
    ids = torch.randint(3, 20, (2, 8))
    rows = write_rows([{"input_ids": row, "labels": row} for row in ids.tolist()])
    report = replay("dora", "--base", LLAMA[0], *rows, code=0, engine="both")
    assert figures(report["baseline"]) == pytest.approx(
        own_figures(adapted, {"input_ids": ids, "labels": ids}), rel=1e-4
    )


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_a_rate_that_diverges_is_lowered(engine):
    report = replay(*LLAMA, "--set=lr=5", "--steps=2", code=1, engine=engine)
    assert report["baseline"]["first_non_finite"] is None and report["baseline"]["divergence"]["after"] > 20
    assert next(it for it in report["fixes"] if it["verdict"] == "confirmed")["change"]["lr"] < 0.5
    assert replay(*LLAMA, "--fix=lr=1000", code=1, engine=engine)["fixes"][0]["verdict"] == "diverges"


def test_bitsandbytes_quantizes_as_the_native_engine_does():
    arguments = [*LLAMA, "--set=quantize=nf4", "--set=lora_r=2"]
    own, native = (replay(*arguments, code=0, engine=it)["baseline"]["steps"][0]["loss"] for it in ("torch", "native"))
    plain = replay(*LLAMA, code=0, engine="native")["baseline"]["steps"][0]["loss"]
    assert abs(own - native) < abs(plain - native) / 10


REMOTE = """
import pathlib, transformers
pathlib.Path("it-ran").touch()
class Config(transformers.LlamaConfig):
    model_type = "mine"
class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""


def test_a_models_own_code_runs_only_when_it_is_trusted():
    saved("llama")
    config = json.loads(Path("model/config.json").read_text())
    config |= {"model_type": "mine", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    Path("model/config.json").write_text(json.dumps(config | {"architectures": ["Model"]}))
    for name in ("model/own.py", "torch.py"):
        Path(name).write_text(REMOTE)
    rows = write_rows([{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}])
    assert "--trust-remote-code" in replay("model", *rows, code=2, engine="auto") and not Path("it-ran").exists()
    assert replay("model", *rows, "--trust-remote-code", code=0)["engine"] == "torch" and Path("it-ran").exists()


def test_what_neither_engine_implements_is_refused_by_name():
    Path("noise.yaml").write_text("neftune_noise_alpha: 5\nlearning_rate: 0.001\n")
    assert "PyTorch engine does not implement neftune_noise_alpha=5" in replay(*LLAMA, "--config=noise.yaml", code=2)
