"""A Lightning classifier. The fault: the optimizer is given only the head's parameters."""

import lightning as L
import torch
from common import FAULT, noisy_patterns, parse_args
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(L.LightningModule):
    def __init__(self, hidden=64, learning_rate=1e-3):
        super().__init__()
        self.save_hyperparameters()
        self.backbone = nn.Sequential(nn.Flatten(), nn.Linear(144, hidden), nn.ReLU(), nn.Dropout(0.1))
        self.head = nn.Linear(hidden, 10)

    def forward(self, images):
        return self.head(self.backbone(images))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = nn.functional.cross_entropy(self(images), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        logits = self(images)
        self.log("val_loss", nn.functional.cross_entropy(logits, labels), prog_bar=True)
        self.log("val_acc", (logits.argmax(1) == labels).float().mean(), prog_bar=True)

    def configure_optimizers(self):
        parameters = self.head.parameters() if FAULT else self.parameters()
        optimizer = torch.optim.AdamW(parameters, lr=self.hparams.learning_rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.8)]


args = parse_args()
L.seed_everything(42)
train_loader = DataLoader(TensorDataset(*noisy_patterns(1280, (1, 12, 12), seed=1)), batch_size=32, shuffle=True)
val_loader = DataLoader(TensorDataset(*noisy_patterns(256, (1, 12, 12), seed=2)), batch_size=64)
checkpoints = ModelCheckpoint(dirpath=args.output_dir / "checkpoints", save_top_k=-1)
trainer = L.Trainer(max_epochs=4, default_root_dir=args.output_dir, callbacks=[checkpoints])
trainer.fit(Classifier(), train_loader, val_loader, ckpt_path=args.resume)
