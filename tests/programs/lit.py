"""An ordinary Lightning script."""

import os

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.layers(batch[0]), batch[0].sum(1, keepdim=True))

    def training_step(self, batch):
        self.log("train_loss", loss := self.loss(batch), prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=float(os.environ.get("RATE", 0.01)))


lightning.seed_everything(0)
training, held_out = (DataLoader(TensorDataset(torch.randn(count, 8)), batch_size=32) for count in (640, 64))
lightning.Trainer(max_epochs=2).fit(Regression(), training, held_out)
