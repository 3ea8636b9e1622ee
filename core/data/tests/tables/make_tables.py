"""Writes the files beside this one with the real libraries. Each holds the rows of the .jsonl that shares its stem.

pip install datasets pandas
python core/data/tests/tables/make_tables.py
"""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from datasets import Dataset, DatasetDict, Features, Json, List
from pyarrow import feather, parquet

Rows = list[dict[str, Any]]

TOKENS: Rows = [
    {"input_ids": [1, 6, 6 + n, 2], "attention_mask": [1, 1, 1, n % 2], "labels": [-100, -100, 6 + n, 2]}
    for n in range(5)
]
TURNS = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]
CHAT: Rows = [{"messages": TURNS}, {"messages": [TURNS[0] | {"name": "there"}, TURNS[1], *TURNS]}]
VOTES: Rows = [{"prompt": "hi", "completion": answer, "label": answer == " yes"} for answer in (" yes", " no é")]
MIXED: Rows = [
    {"prompt": "hi", "completion": " yes", "label": True},
    {"prompt": "hi", "chosen": " yes", "rejected": " no"},
    {"text": "hi there"},
    {"input_ids": [6, 7, 8, 9], "seq_lengths": [1, 3]},
    {"text": "hi", "image": {"path": "a.png"}},
]


def table(rows: Rows) -> pa.Table:
    return pa.Table.from_struct_array(pa.array(rows))


def main() -> None:
    for stem, rows in {"tokens": TOKENS, "chat": CHAT, "mixed": MIXED, "votes": VOTES}.items():
        Path(f"{stem}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tokens = Dataset.from_list(TOKENS)
    shutil.rmtree("tokens.dict", ignore_errors=True)
    splits = DatasetDict({"test": tokens.select([0]), "train": tokens})
    splits.save_to_disk("tokens.dict", num_shards={"test": 1, "train": 2})
    tokens.to_parquet("tokens.datasets.parquet", batch_size=2)
    odd = pa.schema(
        {
            "input_ids": pa.list_(pa.uint16(), 4),
            "attention_mask": pa.large_list(pa.bool_()),
            "labels": pa.list_(pa.float64()),
        }
    )
    feather.write_feather(table(TOKENS).cast(odd), "tokens.lz4.feather", chunksize=2)
    options: dict[str, Any] = {"use_compliant_nested_type": False, "store_schema": False, "data_page_version": "2.0"}
    parquet.write_table(table(TOKENS), "tokens.gzip.parquet", compression="gzip", **options)
    checked: dict[str, Any] = {"write_page_checksum": True, "write_statistics": False, "store_schema": False}
    parquet.write_table(table(VOTES), "votes.checksums.parquet", compression="none", **checked)
    columns: dict[str, Any] = {key: np.array([row[key] for row in TOKENS], np.int32) for key in TOKENS[0]}
    np.savez_compressed("tokens.npz", **columns)

    ragged = {key: np.array([*(np.array(row[key]) for row in TOKENS), None], object)[:-1] for key in TOKENS[0]}
    np.savez("tokens.objects.npz", allow_pickle=True, **ragged)
    np.savez("chat.npz", messages=np.array([row["messages"] for row in CHAT], object))
    columns = {key: np.array([row[key] for row in VOTES]) for key in VOTES[0]}
    np.savez_compressed("votes.npz", **columns)

    pd.DataFrame(CHAT).to_parquet("chat.pandas.parquet", compression="zstd")
    Dataset.from_list(CHAT, features=Features({"messages": List(Json())})).to_parquet("chat.json-feature.parquet")

    mixed = table(MIXED).append_column("made", pa.array([0] * len(MIXED), pa.timestamp("s")))
    for name, kind in (("prompt", pa.dictionary(pa.int8(), pa.string())), ("text", pa.string_view())):
        mixed = mixed.set_column(mixed.schema.get_field_index(name), name, mixed[name].cast(kind))
    with pa.ipc.new_stream("mixed.zstd.arrow", mixed.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as out:
        out.write_table(mixed)
    parquet.write_table(table(MIXED), "mixed.brotli.parquet", compression="brotli")


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    main()
