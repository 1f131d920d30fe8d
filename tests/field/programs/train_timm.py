"""A ResNet trained with timm's own utilities. The fault: the model stays in eval mode after the first validation."""

import logging

import timm
import torch
from common import FAULT, noisy_patterns, parse_args
from timm import utils
from timm.loss import LabelSmoothingCrossEntropy
from timm.models import resume_checkpoint
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from torch.utils.data import DataLoader, TensorDataset

logger = logging.getLogger("train")


def train_one_epoch(epoch):
    losses = utils.AverageMeter()
    if not FAULT:
        model.train()
    for index, (images, labels) in enumerate(train_loader):
        loss = train_loss_fn(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.update(loss.item(), len(images))
        scheduler.step_update(num_updates=epoch * len(train_loader) + index + 1, metric=losses.avg)
        if index % 5 == 0:
            logger.info(
                f"Train: {epoch} [{index:>4d}/{len(train_loader)} ({100 * (index + 1) / len(train_loader):>3.0f}%)]  "
                f"Loss: {losses.val:#.3g} ({losses.avg:#.3g})  LR: {optimizer.param_groups[0]['lr']:.3e}"
            )
    return {"loss": losses.avg}


@torch.no_grad()
def validate():
    losses, top1 = utils.AverageMeter(), utils.AverageMeter()
    model.eval()
    for index, (images, labels) in enumerate(eval_loader):
        logits = model(images)
        losses.update(torch.nn.functional.cross_entropy(logits, labels).item(), len(images))
        top1.update(utils.accuracy(logits, labels)[0].item(), len(images))
        logger.info(
            f"Test: [{index:>4d}/{len(eval_loader) - 1}]  Loss: {losses.val:>7.3f} ({losses.avg:>6.3f})  "
            f"Acc@1: {top1.val:>7.3f} ({top1.avg:>7.3f})"
        )
    return {"loss": losses.avg, "top1": top1.avg}


args = parse_args()
utils.setup_default_logging()
utils.random_seed(42)
train_loader = DataLoader(TensorDataset(*noisy_patterns(640, (3, 16, 16), 1, noise=0.7)), batch_size=32, shuffle=True)
eval_loader = DataLoader(TensorDataset(*noisy_patterns(128, (3, 16, 16), 2, noise=0.7)), batch_size=64)
model = timm.create_model("test_resnet", pretrained=False, num_classes=10)
optimizer = create_optimizer_v2(model, opt="sgd", lr=0.05, momentum=0.9, weight_decay=2e-5)
scheduler, epochs = create_scheduler_v2(optimizer, sched="cosine", num_epochs=4, warmup_epochs=1, warmup_lr=0.01)
train_loss_fn = LabelSmoothingCrossEntropy(smoothing=0.1)

start_epoch = 0
if args.resume:
    start_epoch = resume_checkpoint(model, args.resume, optimizer=optimizer)
    scheduler.step(start_epoch)

args.output_dir.mkdir(parents=True, exist_ok=True)
saver = utils.CheckpointSaver(model, optimizer, checkpoint_dir=str(args.output_dir), recovery_dir=str(args.output_dir))
for epoch in range(start_epoch, epochs):
    train_metrics = train_one_epoch(epoch)
    eval_metrics = validate()
    summary, lr = args.output_dir / "summary.csv", optimizer.param_groups[0]["lr"]
    utils.update_summary(epoch, train_metrics, eval_metrics, filename=summary, lr=lr, write_header=epoch == start_epoch)
    best_metric, best_epoch = saver.save_checkpoint(epoch, metric=eval_metrics["top1"])
    scheduler.step(epoch + 1, eval_metrics["top1"])
logger.info(f"*** Best metric: {best_metric} (epoch {best_epoch})")
