"""Writes the samples in `single/`, which are one file each, and `single.safetensors`, which holds their values.

    pip install torch numpy safetensors && python make_single.py

Paddle's files are pickles of NumPy arrays, and are laid out here as `paddle.save` lays them out.
"""

import pickle
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file

FOLDER = Path(__file__).parent / "single"
FOLDER.mkdir(exist_ok=True)
random = np.random.default_rng(0)
matrix = random.normal(size=(3, 4)).astype("f4")
# Over 4 KiB, so that it is left on disk.
large = random.normal(size=(33, 32)).astype("f4")
save_file({"matrix": matrix, "large": large}, FOLDER.with_suffix(".safetensors"))

np.save(FOLDER / "fortran.npy", np.asfortranarray(matrix.astype(">f4")))
np.save(FOLDER / "objects.npy", np.array({"fc": {"kernel": matrix}}))
np.savez_compressed(FOLDER / "weights.npz", names=np.array(["a"]), raw=np.zeros(2, "V2"), **{"fc/kernel": matrix})

names = {"fc.weight": "linear_0.w_0", "head.weight": "linear_1.w_0"}
weights = {"fc.weight": large, "head.weight": matrix, "StructuredToParameterName@@": names}
(FOLDER / "model_state.pdparams").write_bytes(pickle.dumps(weights, protocol=2))
state = {"linear_1.w_0_moment1_0": matrix, "linear_1.w_0_moment2_0": np.zeros_like(matrix)}
(FOLDER / "optimizer.pdopt").write_bytes(pickle.dumps(state | {"LR_Scheduler": {"last_lr": 1e-5}}, protocol=4))
nested = {"model": {"fc.weight": ("linear_0.w_0", large)}}
(FOLDER / "nested.pdparams").write_bytes(pickle.dumps(nested, protocol=4))
(FOLDER / "embedded.pkl").write_bytes(pickle.dumps({"fc.weight": torch.from_numpy(large)}, protocol=2))

values = torch.from_numpy(matrix)
scales = torch.tensor([0.1, float("inf"), 0.1])
unusual = {
    "tensor": torch.quantize_per_tensor(values, 0.25, 0, torch.qint8),
    "channel": torch._make_per_channel_quantized_tensor(
        values.to(torch.int8), scales.double(), torch.zeros(3).long(), 0
    ),
    "sparse": values.to_sparse_csr(),
}
torch.save(unusual, FOLDER / "quantized.pth")
