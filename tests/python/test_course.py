"""From a save, the native engine takes the steps that Trainer and TRL took, and gets the figures that they logged."""

import json
import math
import os
import random
import subprocess
import sys
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import trl
from test_engine import SAMPLES, default_device, replay  # noqa: F401
from test_loading import tiny

LLAMA = SAMPLES / "tiny-llama"
SAVED = 4
USUAL = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 3e-3}
USUAL |= {"save_steps": SAVED, "logging_steps": 1, "use_cpu": True, "bf16": False, "report_to": []}


def tokens(count):
    return [random.randrange(5, 30) for _ in range(count)]


def make_rows(make=lambda ids: {"input_ids": ids, "labels": ids}, count=21):
    random.seed(0)
    rows = [make(tokens(random.randrange(5, 14))) for _ in range(count)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return datasets.Dataset.from_list(rows)


def llama():
    return transformers.AutoModelForCausalLM.from_pretrained(LLAMA)


def train(model, rows, collator=transformers.DataCollatorForSeq2Seq, **arguments):
    arguments = transformers.TrainingArguments("out", **USUAL | arguments)
    padding = collator(transformers.AutoTokenizer.from_pretrained(LLAMA))
    transformers.Trainer(model, arguments, padding, rows).train()


def logged():
    last = max(Path("out").glob("checkpoint-*"), key=lambda it: int(it.name.partition("-")[2]))
    return [it for it in json.loads((last / "trainer_state.json").read_text())["log_history"] if it["step"] > SAVED]


def resume(*arguments, code=0, engine="native", steps=None):
    given = ["--data", "rows.jsonl", "--steps", str(steps or len(logged()))]
    return replay(f"out/checkpoint-{SAVED}", *given, *arguments, code=code, engine=engine)


def assert_as_logged(*arguments, engine="native"):
    report, keys = resume(*arguments, engine=engine), {"loss": "loss", "grad_norm": "grad_norm"}
    keys |= {"lr": "learning_rate"} if engine == "native" else {}
    assert report["first_step"] == SAVED + 1, report["baseline"]["notes"]
    assert len(logged()) > 3
    for own, theirs in keys.items():
        wanted = pytest.approx([it[theirs] for it in logged()], rel=1e-3)
        assert [it[own] for it in report["baseline"]["steps"]] == wanted, own
    return report


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"lr_scheduler_type": "cosine", "warmup_steps": 6, "seed": 7, "weight_decay": 0.5},
        {"lr_scheduler_type": "cosine_with_restarts", "warmup_steps": 0.3, "lr_scheduler_kwargs": {"num_cycles": 2}},
        {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 1e-3}, "data_seed": 3},
        {"lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"power": 2}, "dataloader_drop_last": True},
        {"lr_scheduler_type": "inverse_sqrt", "warmup_steps": 2, "max_steps": 14},
        {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 9, "train_sampling_strategy": "sequential"},
        {"optim": "adafactor", "label_smoothing_factor": 0.1},
        {"optim": "lion_32bit", "learning_rate": 1e-4},
        {"optim": "rmsprop"},
    ],
    ids=lambda it: "-".join(map(str, it.values())),
)
def test_a_trainers_next_steps(arguments):
    train(llama(), make_rows(), **arguments)
    assert not {"lr_scheduler_type", "warmup_steps"} & {*assert_as_logged()["left_out"]}


def test_the_pytorch_engine_follows_them_too():
    train(llama(), make_rows(), warmup_steps=6)
    assert_as_logged(engine="torch")


def test_two_processes():
    make_rows(count=23)
    Path("train.py").write_text(
        "import datasets, test_course\n"
        "rows = datasets.Dataset.from_list([*map(test_course.json.loads, open('rows.jsonl'))])\n"
        "test_course.train(test_course.llama(), rows, ddp_backend='gloo')\n"
    )
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    subprocess.run([*launch, "train.py"], check=True, env=os.environ | {"PYTHONPATH": paths})
    assert_as_logged()


def without_dropout(model_type, auto_class, **more):
    config = tiny(model_type).config
    config.update({key: 0.0 for key in config.to_dict() if "dropout" in key} | more)
    torch.manual_seed(0)
    return auto_class.from_config(config)


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_experts_resume_from_their_stacked_state(model_type):
    model = without_dropout(model_type, transformers.AutoModelForCausalLM, output_router_logits=True)
    train(model, make_rows())
    assert_as_logged()


def test_an_encoder_with_a_decoder():
    model = without_dropout("t5", transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=0)
    train(model, make_rows(lambda ids: {"input_ids": ids, "labels": tokens(len(ids) % 5 + 2)}), weight_decay=0.5)
    assert_as_logged()


def test_a_classifier_of_pairs():
    model = without_dropout("bert", transformers.AutoModelForSequenceClassification, num_labels=3)
    rows = make_rows(lambda ids: {"input_ids": ids, "token_type_ids": [it % 2 for it in ids], "label": ids[0] % 3})
    train(model, rows, transformers.DataCollatorWithPadding)
    assert_as_logged()


def text(ids):
    return " ".join(transformers.AutoTokenizer.from_pretrained(LLAMA).decode(ids).split())


@pytest.mark.parametrize("packing", [None, "bfd", "bfd_split", "wrapped"])
def test_trls_sft(packing):
    # Some prompts fill the length, and without packing those rows are dropped.
    rows = make_rows(
        lambda ids: {"input_ids": ids, "completion_mask": [at > len(ids) - 4 for at in range(len(ids))]}, 45
    )
    options = {"packing": True, "packing_strategy": packing, "max_length": 12} if packing else {"max_length": 9}
    arguments = trl.SFTConfig("out", completion_only_loss=True, num_train_epochs=2, **USUAL, **options)
    trl.SFTTrainer(str(LLAMA), arguments, train_dataset=rows).train()
    assert_as_logged()


def test_trls_dpo_holds_an_adapter_against_its_base():
    rows = make_rows(
        lambda ids: {"prompt": text(ids), "chosen": " " + text(tokens(4)), "rejected": " " + text(tokens(6))}
    )
    arguments = trl.DPOConfig("out", loss_type=["sigmoid", "sft"], loss_weights=[1.0, 0.1], **USUAL)
    trl.DPOTrainer(str(LLAMA), args=arguments, train_dataset=rows, peft_config=peft.LoraConfig(use_dora=True)).train()
    assert_as_logged("--base", LLAMA)


def test_a_nan_is_reached_at_the_logged_step_and_its_row_is_named():
    model, rows = llama(), make_rows(count=60).to_list()
    model.get_input_embeddings().weight.requires_grad_(False).data[3] = math.inf
    taken = torch.randperm(len(rows), generator=torch.Generator().manual_seed(42)).tolist()
    rows[taken[4 * SAVED + 10]]["input_ids"][2] = 3
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    train(model, datasets.Dataset.from_list(rows), num_train_epochs=1)

    report = resume(code=1, steps=SAVED)
    fault = report["baseline"]["first_non_finite"]
    assert report["first_step"] + fault["step"] == next(it["step"] for it in logged() if math.isnan(it["grad_norm"]))
    assert fault["rows"] == [taken[4 * SAVED + 10] + 1]
    assert [it["change"] for it in report["fixes"] if it["verdict"] == "confirmed"] == [{"drop_rows": fault["rows"]}]


def test_an_order_that_cannot_be_known_is_said_to_be_so():
    train(llama(), make_rows())
    make_rows(count=30)
    report = resume()
    assert report["first_step"] is None
    assert any("cannot be known" in note and "30 rows" in note for note in report["baseline"]["notes"])
