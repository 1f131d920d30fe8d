"""Trains the residual network with Lightning."""

import math

import lightning as L
import torch
import torch.nn.functional as F
from data import CLASSES, make_loaders
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from model import ResNet

WARMUP = 4


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = ResNet(CLASSES)

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch, index):
        images, labels = batch
        logits = self(images)
        loss = F.cross_entropy(logits, labels, label_smoothing=0.05)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, index):
        images, labels = batch
        scores = self(images)
        self.log("val_loss", F.cross_entropy(scores, labels))
        self.log("val_accuracy", (scores.argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        weights = [parameter for parameter in self.parameters() if parameter.ndim > 1]
        others = [parameter for parameter in self.parameters() if parameter.ndim <= 1]
        groups = [{"params": weights, "weight_decay": 5e-4}, {"params": others, "weight_decay": 0.0}]
        optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9, nesterov=True)
        total = self.trainer.estimated_stepping_batches

        def factor(step):
            if step < WARMUP:
                return (step + 1) / WARMUP
            return 0.5 * (1 + math.cos(math.pi * (step - WARMUP) / (total - WARMUP)))

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Preview(L.Callback):
    """Prints the predictions for a few validation images after each epoch."""

    def on_train_epoch_end(self, trainer, module):
        images, _ = next(iter(trainer.val_dataloaders))
        module.eval()
        with torch.no_grad():
            print("predictions:", module(images[::8].to(module.dtype)).argmax(1).tolist())
        module.train()


L.seed_everything(0)
trainer = L.Trainer(
    accelerator="cpu",
    max_epochs=3,
    precision="32-true",
    gradient_clip_val=2.0,
    log_every_n_steps=1,
    logger=CSVLogger("out"),
    callbacks=[LearningRateMonitor("step"), Preview()],
    enable_checkpointing=False,
    enable_model_summary=False,
)
classifier = Classifier()
trainer.fit(classifier, *make_loaders())
