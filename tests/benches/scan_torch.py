"""The fastest ways found to look for NaN with PyTorch: python scan_torch.py FILE aminmax|sum"""

import sys
from collections.abc import Iterator

import torch
from safetensors import safe_open


def tensors(path: str) -> Iterator[torch.Tensor]:
    if path.endswith(".pth"):
        yield from torch.load(path, mmap=True, weights_only=True).values()
    else:
        with safe_open(path, "pt") as file:
            yield from map(file.get_tensor, file.keys())


if __name__ == "__main__":
    path, method = sys.argv[1:]
    # Neither has a float8 kernel.
    widened = (t.bfloat16() if t.itemsize == 1 else t for t in tensors(path))
    reduced = (torch.stack(t.aminmax()) if method == "aminmax" else t.sum() for t in widened)
    print(sum(bool(value.isnan().any()) for value in reduced))
