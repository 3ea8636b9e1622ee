"""transformers, PEFT and TRL, on a model made here."""

import contextlib
import copy
import json
import math
import os
from pathlib import Path

import ckpt_audit
import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from accelerate.state import AcceleratorState
from scripts import lit
from support import DEVICE, Apply, alarms, blamed, first_non_finite, fixes, identical, manifest, refused


@pytest.fixture(autouse=True)
def default_device():
    """A data loader needs it to be the CPU."""


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, pad_token_id=0, **sizes)).to(DEVICE)


def rows(count=8):
    ids = torch.randint(3, 31, (count, 7), generator=torch.Generator().manual_seed(0)).tolist()
    return [{"input_ids": [*row, 2], "labels": [*row, 2]} for row in ids]


def arguments(kind=transformers.TrainingArguments, **given):
    AcceleratorState._reset_state(reset_partial_state=True)
    quiet = {
        "output_dir": "run",
        "use_cpu": DEVICE == "cpu",
        "report_to": [],
        "disable_tqdm": True,
        "logging_strategy": "no",
    }
    return kind(**{**quiet, "max_steps": 4, "per_device_train_batch_size": 2, "save_strategy": "no", **given})


def trainer(model, data=None, callbacks=None, **given):
    callbacks = [ckpt_audit.AuditCallback()] if callbacks is None else callbacks
    return transformers.Trainer(model, arguments(**given), train_dataset=data or rows(), callbacks=callbacks)


def test_a_healthy_trainer_is_unchanged_and_quiet(caplog):
    options = {"bf16": True, "gradient_checkpointing": True, "gradient_accumulation_steps": 2, "warmup_steps": 2}
    models = llama(), llama()
    trainer(models[0], callbacks=[], **options).train()
    trainer(models[1], save_strategy="steps", save_steps=2, **options).train()
    assert identical(*(list(model.parameters()) for model in models))
    assert sorted(os.listdir("run")) == ["checkpoint-2", "checkpoint-4"]
    assert [record for record in caplog.records if record.name == "ckpt_audit"] == []
    trainer(llama(), **options).train(resume_from_checkpoint="run/checkpoint-2")


def test_the_gate_stops_a_half_model_before_any_step():
    model = llama().half()
    gated = trainer(model, optim="adamw_torch")
    with pytest.raises(ckpt_audit.AuditFailed, match="(?s)stopped at its start.*fp16-adam.*set bf16 to true") as raised:
        gated.train()
    assert gated.state.global_step == 0 and all(parameter.grad is None for parameter in model.parameters())
    assert raised.value.path.samefile("run/_captured-step") and os.listdir("run") == ["_captured-step"]

    with pytest.raises(ckpt_audit.AuditFailed, match="fp16-adam"):
        trainer(model, callbacks=[ckpt_audit.AuditCallback(fail_on="warning")]).train()


def test_the_gate_reads_the_first_batch():
    model = llama()
    before = copy.deepcopy(list(model.parameters()))
    shifted = [{**row, "labels": [*row["labels"][1:], -100]} for row in rows()]
    with pytest.raises(ckpt_audit.AuditFailed, match="(?s)first batch.*label-mask/misaligned"):
        trainer(model, shifted).train()
    assert identical(before, model.parameters()) and not model._forward_hooks


@pytest.mark.parametrize("bad_step", [0, 2])
def test_a_bad_step_of_a_trainer_is_caught(bad_step):
    model = llama()
    model.model.embed_tokens.weight.data[31] = 3e38
    data = rows()
    data[2 * bad_step]["input_ids"][2] = 31
    model.model.layers[0].input_layernorm = torch.nn.LayerNorm(32)
    with pytest.raises(ckpt_audit.AuditFailed, match=f"step {bad_step + 1} went wrong"):
        trainer(model, data, train_sampling_strategy="sequential", bf16=True).train()
    assert blamed("run/_captured-step") == ("forward", "model.layers.0.input_layernorm")
    assert manifest("run/_captured-step")["recipe"].items() >= {"autocast": "bfloat16", "max_grad_norm": 1.0}.items()


@pytest.mark.parametrize("empty", [0, 2])
@pytest.mark.parametrize("size", [1, 2])
def test_a_row_with_no_label_does_not_end_the_run(empty, size, caplog):
    data = rows()
    data[empty]["labels"] = [-100] * 8
    watched = trainer(llama(), data, train_sampling_strategy="sequential", per_device_train_batch_size=size)
    assert watched.train().global_step == 4 and os.listdir("run") == []
    assert (f"step {empty + 1} has a loss that is not finite" in caplog.text) == (size == 1)


def test_data_with_no_label_at_all_does():
    data = [{**row, "labels": [-100] * 8} for row in rows()]
    with pytest.raises(ckpt_audit.AuditFailed, match="no-supervised-tokens"):
        trainer(llama(), data).train()


@pytest.mark.parametrize("on_fault", ["stop", "skip"])
def test_the_step_and_the_row_are_numbered_as_the_trainer_has_them(on_fault):
    model, data = llama(), rows(16)
    model.model.embed_tokens.weight.data[31] = 0
    model.model.embed_tokens.register_forward_hook(lambda _, ids, x: x / x.norm(dim=-1, keepdim=True))
    data[11]["input_ids"][2] = 31
    options = {"gradient_accumulation_steps": 2, "logging_strategy": "steps", "logging_steps": 1}
    alone = trainer(copy.deepcopy(model), data, [], **options)
    alone.train()
    logged = next(it["step"] for it in alone.state.log_history if math.isnan(it["grad_norm"]))

    with pytest.raises(ckpt_audit.AuditFailed) if on_fault == "stop" else contextlib.nullcontext():
        trainer(model, data, [ckpt_audit.AuditCallback(on_fault=on_fault)], **options).train()
    evidence = first_non_finite("run/_captured-step").evidence
    assert (evidence["step"], evidence["dataset_rows"]) == (logged, [11])
    assert all(it.isfinite().all() for it in model.parameters())
    kept = Path("run/_captured-step/rows.jsonl").read_text().splitlines()
    assert json.loads(kept[evidence["rows"][0] - 1])["input_ids"] == data[11]["input_ids"]


def test_eager_attention_that_overflows_is_cured_by_the_fused_kind():
    model = llama().half()
    model.set_attn_implementation("eager")
    attention, ids = model.model.layers[0].self_attn, torch.tensor([rows(1)[0]["input_ids"]], device=DEVICE)
    for projection in (attention.q_proj, attention.k_proj):
        projection.weight.data *= 3000
    optimizer = torch.optim.SGD([model.lm_head.weight], lr=1)
    report = ckpt_audit.replay(model, optimizer, lambda: model(ids, labels=ids).loss)
    assert (
        "modeling_llama.py" in report.findings[0].evidence["source"] and fixes(report)["attention=sdpa"] == "confirmed"
    )
    assert (
        report.findings[0].evidence["called_from"].startswith(__file__) and model.config._attn_implementation == "eager"
    )


def test_the_lightning_callback():
    healthy = lit.fit(callbacks=[ckpt_audit.LightningAuditCallback()])
    assert identical(healthy.parameters(), lit.fit().parameters()) and os.listdir() == []
    with pytest.raises(ckpt_audit.AuditFailed, match=r"(?s)step 1 went wrong.*lit.py.*dataset\[7\].*confirmed"):
        lit.fit(7, callbacks=[ckpt_audit.LightningAuditCallback()])
    skipped = lit.fit(7, callbacks=[ckpt_audit.LightningAuditCallback(on_fault="skip")])
    assert skipped.net.weight.isfinite().all() and skipped.trainer.callback_metrics["loss"].isfinite()


def test_each_save_is_audited():
    class Spoil(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            os.truncate(Path("run/checkpoint-2/model.safetensors"), 9000)

    with pytest.raises(ckpt_audit.AuditFailed, match="(?s)checkpoint-2 fails.*integrity/truncated"):
        trainer(llama(), callbacks=[Spoil(), ckpt_audit.AuditCallback()], save_strategy="steps", save_steps=2).train()


@pytest.mark.parametrize("is_half", [False, True])
def test_peft_with_gradient_checkpointing(replay, is_half):
    model = llama().half()
    model.gradient_checkpointing_enable()
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, modules_to_save=None, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(model, config, autocast_adapter_dtype=not is_half).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    ids = torch.tensor([row["input_ids"] for row in rows(2)], device=DEVICE)
    with ckpt_audit.capture(model, optimizer, "step"):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
    if is_half:
        assert alarms()[0] == "dtype-mismatch/fp16-adam"
        assert replay(code=1)["fixes"][-1]["change"]["trainable_dtype"] == "float32"
    else:
        assert ckpt_audit.check("step").findings == []


@pytest.mark.asserts_on_device
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_generate(attention):
    model = llama().half().eval()
    model.set_attn_implementation(attention)
    ids = torch.tensor([[0, 0, 5], [6, 7, 8]], device=DEVICE)
    prompt = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    alone = model.generate(**prompt, max_new_tokens=4)
    with ckpt_audit.capture(model, None, "step"):
        assert torch.equal(model.generate(**prompt, max_new_tokens=4), alone)
    assert ckpt_audit.check("step").findings == []

    model.model.layers[1].mlp.up_proj.weight.data.fill_(3e4)
    with refused(RuntimeError, "probability tensor"), ckpt_audit.capture(model, None, "step"):
        model.generate(**prompt, max_new_tokens=4, do_sample=True)
    assert blamed() == ("forward", "model.layers.1.mlp.up_proj")


def test_a_failure_in_sampling_gets_its_line_and_a_fix(replay):
    model = llama().half()
    model.model.layers[1].mlp.act_fn = Apply(lambda x: (x * 1e6).tanh() * (x * 1e6) / 1e6)
    with pytest.raises(RuntimeError, match="probability tensor"):
        with ckpt_audit.watch(model, torch.optim.AdamW(model.parameters()), "step"):
            model.generate(torch.tensor([[5, 6, 7]], device=DEVICE), max_new_tokens=4, do_sample=True)
    assert blamed() == ("forward", "model.layers.1.mlp.act_fn")
    assert fixes(replay(code=1)) == {"float32_modules=model.layers.1.mlp.act_fn": "confirmed"}


def tokenizer():
    words = ["<pad>", "<s>", "</s>", *"abcdefgh"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl(kind, caplog):
    answers = {"completion": " c d e"} if kind == "SFT" else {"chosen": " c d", "rejected": " e f g"}
    data = datasets.Dataset.from_list([{"prompt": "a b" + " h" * (at % 3), **answers} for at in range(8)])

    def train(model, *callbacks):
        config = arguments(getattr(trl, f"{kind}Config"), save_strategy="steps", save_steps=4, learning_rate=1e-3)
        given = {"train_dataset": data, "processing_class": tokenizer(), "peft_config": peft.LoraConfig(r=4)}
        getattr(trl, f"{kind}Trainer")(model, args=config, callbacks=list(callbacks), **given).train()
        return list(model.parameters())

    assert identical(train(llama()), train(llama(), ckpt_audit.AuditCallback()))
    assert [record for record in caplog.records if record.name == "ckpt_audit"] == []

    class Spoil(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            model.model.layers[1].mlp.down_proj.weight.data[0, 0] = torch.nan

    model = llama()
    with pytest.raises(ckpt_audit.AuditFailed, match="step 2 went wrong"):
        train(model, Spoil(), ckpt_audit.AuditCallback())
    assert blamed("run/_captured-step") == ("forward", "base_model.model.model.layers.1.mlp.down_proj")
