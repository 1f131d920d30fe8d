"""Faults under Lightning."""

import lightning as L
import torch
from common import FAULT, FEATURES, cluster_set, launch, log, mlp
from torch import nn
from torch.utils.data import DataLoader


class Classifier(L.LightningModule):
    def __init__(self, backbone, interval="step"):
        super().__init__()
        self.backbone, self.head, self.interval = backbone, nn.Linear(FEATURES, 4), interval

    def forward(self, inputs):
        return self.head(self.backbone(inputs))

    def training_step(self, batch, _):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        log(self.global_step + 1, loss)
        return loss

    def validation_step(self, batch, _):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.02, epochs=4, steps_per_epoch=10)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": self.interval}}


def fit(module):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(accelerator="cpu", max_epochs=4, gradient_clip_val=1.0, enable_model_summary=False, **quiet)
    trainer.fit(module, DataLoader(cluster_set(320), 32, shuffle=True), DataLoader(cluster_set(64), 64))


def from_scratch():
    fit(Classifier(mlp(outputs=FEATURES), interval="epoch" if FAULT else "step"))


def transfer():
    # A model comes from `from_pretrained` in eval mode, and Lightning leaves each module in the mode that it finds.
    backbone = mlp(outputs=FEATURES, dropout=0.1).eval()
    fit(Classifier(backbone if FAULT else backbone.train()))


if __name__ == "__main__":
    launch(globals())
