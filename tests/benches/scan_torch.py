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
    reduced = (torch.stack(t.aminmax()) if method == "aminmax" else t.sum() for t in tensors(path))
    print(sum(bool(value.isnan().any()) for value in reduced))
