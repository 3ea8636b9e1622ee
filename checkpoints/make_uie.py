"""Writes the sample in uie/ with real PaddleNLP, which does not install beside what make.py needs.

pip install paddlepaddle==2.6.2 paddlenlp==2.6.1
pip install "numpy<2" "pyarrow<18" "datasets<3" "huggingface_hub<0.24" aistudio-sdk==0.2.6
python checkpoints/make_uie.py
"""

import json
import os
from pathlib import Path
from typing import Any

import paddle
from paddlenlp.transformers import UIE, ErnieConfig, ErnieTokenizer

LENGTH = 40
CLASSES = "Mood[good,bad]"
# A prompt, a content, and the answers in it.
EXAMPLES = [
    ("城市", "周一，火车从南京开往苏州。", ["南京", "苏州"]),
    ("时间", "周一，火车从南京开往苏州。", ["周一"]),
    ("价格", "周一，火车从南京开往苏州。", []),
    ("价格", "车票涨到了¥35，高铁更贵。", ["¥35"]),
    ("City", "Trains leave Orléans at noon.", ["Orléans"]),
    ("Time", "Trains leave Orléans at noon.", ["noon"]),
    ("Price", "Trains leave Orléans at noon.", []),
    (CLASSES, "Trains leave.", ["good"]),
]
WORDS = "city time price mood good bad train ##s leave or ##leans at noon 35 . , [ ]".split()


def make_row(prompt: str, content: str, answers: list[str]) -> dict[str, Any]:
    # A class label lies in the prompt, which ends one place before the content.
    starts = [prompt.index(text) - len(prompt) - 1 if prompt == CLASSES else content.index(text) for text in answers]
    results = [{"text": text, "start": at, "end": at + len(text)} for text, at in zip(answers, starts, strict=True)]
    return {"content": content, "result_list": results, "prompt": prompt}


def tokenize(tokenizer: Any, row: dict[str, Any]) -> dict[str, list[int]]:
    columns = {f"return_{name}": True for name in ("attention_mask", "position_ids", "offsets_mapping")}
    encoded = dict(tokenizer(row["prompt"], row["content"], max_length=LENGTH, padding="max_length", **columns))
    places = list(zip(encoded["token_type_ids"], encoded.pop("offset_mapping"), strict=True))

    def marks(offsets: list[int]) -> list[int]:
        wanted = [(1, at) if at >= 0 else (0, at + len(row["prompt"]) + 1) for at in offsets]
        return [int(any(part == kind and first <= at < end for part, at in wanted)) for kind, (first, end) in places]

    starts, ends = ([result[key] - back for result in row["result_list"]] for key, back in (("start", 0), ("end", 1)))
    return encoded | {"start_positions": marks(starts), "end_positions": marks(ends)}


def write_rows(path: str, rows: list[dict[str, Any]]) -> None:
    Path(path).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")


def train(model: Any, rows: list[dict[str, list[int]]]) -> None:
    """Saves after two steps on all rows, with the losses of the third step and after it."""
    model.eval()
    batch = {key: paddle.to_tensor([row[key] for row in rows]) for key in rows[0]}
    marks = [batch.pop(key).astype("float32") for key in ("start_positions", "end_positions")]
    optimizer, losses = paddle.optimizer.AdamW(1e-2, parameters=model.parameters()), []
    for step in range(4):
        if step == 2:
            model.save_pretrained("after-two-steps")
            paddle.save(optimizer.state_dict(), "after-two-steps/optimizer.pdopt")
        loss = sum(map(paddle.nn.BCELoss(), model(**batch), marks), paddle.zeros([])) / 2
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    Path("next-losses.json").write_text(json.dumps(losses[2:]) + "\n")


def main() -> None:
    characters = sorted(
        {c for prompt, content, _ in EXAMPLES[:4] for c in prompt + content if not c.isascii()} - {"铁"}
    )
    vocabulary = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]", *WORDS, *characters]
    Path("model").mkdir(exist_ok=True)
    Path("model/vocab.txt").write_text("\n".join(vocabulary) + "\n", encoding="utf-8")
    tokenizer = ErnieTokenizer("model/vocab.txt")
    tokenizer.save_pretrained("model")

    paddle.seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    tables = {"vocab_size": len(vocabulary), "max_position_embeddings": 512, "type_vocab_size": 4, "use_task_id": True}
    model = UIE(ErnieConfig(**sizes, **tables))
    model.save_pretrained("model")

    rows = [make_row(*example) for example in EXAMPLES]
    write_rows("train.txt", rows)
    tokenized = [tokenize(tokenizer, row) for row in rows]
    write_rows("tokenized.jsonl", tokenized)
    train(model, tokenized)
    # Offsets in bytes of UTF-8, as some labelling tools export them.
    for row in rows[:4]:
        for result in row["result_list"]:
            result.update({key: len(row["content"][: result[key]].encode()) for key in ("start", "end")})
    write_rows("byte-offsets.txt", rows)


if __name__ == "__main__":
    os.chdir(Path(__file__).parent / "uie")
    main()
