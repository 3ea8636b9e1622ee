"""Lightning, which passes a closure and never calls the model's `forward`."""

import sys

import lightning
import torch
from torch import nn


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 4, bias=False)

    def training_step(self, batch, index):
        loss = self.net(batch).square().sum(-1).sqrt().mean()  # at fault
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(zero_row=None, **options):
    torch.manual_seed(0)
    data, module = torch.randn(24, 4), Module()
    if zero_row is not None:
        data[zero_row] = 0
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", accumulate_grad_batches=2, **quiet, **options)
    trainer.fit(module, torch.utils.data.DataLoader(data, 3))
    return module


if __name__ == "__main__":
    fit(int(sys.argv[1]), gradient_clip_val=1.0, precision="bf16-mixed")
