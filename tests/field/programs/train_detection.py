"""A small Faster R-CNN that finds coloured squares. The fault: the random flip moves the image but not its boxes."""

import time

import torch
from common import FAULT, parse_args
from torch import nn
from torchvision import tv_tensors
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign
from torchvision.transforms import v2

SIZE = 64


class Squares(torch.utils.data.Dataset):
    flip = v2.RandomHorizontalFlip(0.5)

    def __len__(self):
        return 60

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        x, y = torch.randint(SIZE - 24, (2,), generator=generator).tolist()
        side, colour = 14 + index % 10, index % 3
        image = 0.2 * torch.rand(3, SIZE, SIZE, generator=generator)
        image[colour, y : y + side, x : x + side] = 1.0
        boxes = torch.tensor([[x, y, x + side, y + side]], dtype=torch.float32)
        # A transform passes a plain tensor through untouched.
        if not FAULT:
            boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(SIZE, SIZE))
        return self.flip(tv_tensors.Image(image), {"boxes": boxes, "labels": torch.tensor([colour + 1])})


def build_model():
    backbone = nn.Sequential(*(Conv2dNormActivation(a, b, stride=2) for a, b in [(3, 8), (8, 16), (16, 32)]))
    backbone.out_channels = 32
    return FasterRCNN(
        backbone,
        min_size=SIZE,
        max_size=SIZE,
        rpn_anchor_generator=AnchorGenerator(sizes=((16, 24),), aspect_ratios=((1.0,),)),
        rpn_post_nms_top_n_train=32,
        box_roi_pool=MultiScaleRoIAlign(featmap_names=["0"], output_size=3, sampling_ratio=2),
        box_head=TwoMLPHead(32 * 3 * 3, 64),
        box_predictor=FastRCNNPredictor(64, num_classes=4),
    )


args = parse_args()
torch.manual_seed(1)
loader = torch.utils.data.DataLoader(
    Squares(), batch_size=4, shuffle=True, collate_fn=lambda batch: tuple(zip(*batch, strict=True))
)
model = build_model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=0.0005)
lr_scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.1)

start_epoch = 0
if args.resume:
    checkpoint = torch.load(args.resume, map_location="cpu", weights_only=True)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    lr_scheduler.load_state_dict(checkpoint["lr_scheduler"])
    start_epoch = checkpoint["epoch"] + 1

args.output_dir.mkdir(parents=True, exist_ok=True)
print("Start training")
for epoch in range(start_epoch, 4):
    model.train()
    history, started = {}, time.time()
    for index, (images, targets) in enumerate(loader):
        losses = model(list(images), list(targets))
        loss = sum(losses.values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for name, value in {"loss": loss, **losses}.items():
            history.setdefault(name, []).append(value.item())
        # torchvision's reference scripts print each loss as "median (mean)".
        if index % 5 == 0 or index == len(loader) - 1:
            meters = "  ".join(
                f"{name}: {torch.tensor(values[-20:]).median():.4f} ({sum(values) / len(values):.4f})"
                for name, values in history.items()
            )
            lr, seconds = optimizer.param_groups[0]["lr"], (time.time() - started) / (index + 1)
            print(f"Epoch: [{epoch}]  [{index:2d}/{len(loader)}]  lr: {lr:.6f}  {meters}  time: {seconds:.4f}")
    lr_scheduler.step()
    state = {"model": model, "optimizer": optimizer, "lr_scheduler": lr_scheduler}
    checkpoint = {name: part.state_dict() for name, part in state.items()}
    torch.save({**checkpoint, "epoch": epoch}, args.output_dir / f"model_{epoch}.pth")
