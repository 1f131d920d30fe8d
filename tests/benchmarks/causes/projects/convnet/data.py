"""Synthetic images. Each class is a smooth pattern, under a good deal of noise."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

CLASSES = 8
SIZE = 16
MEAN, STD = 0.5, 0.2


def make_images(count, seed):
    coarse = torch.randn(CLASSES, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    patterns = F.interpolate(coarse, size=SIZE, mode="bilinear")
    chance = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) * CLASSES // count
    images = 0.5 + 0.12 * patterns[labels] + 0.18 * torch.randn(count, 3, SIZE, SIZE, generator=chance)
    return (images.clamp(0, 1) * 255).to(torch.uint8), labels


def augment(image):
    if torch.rand(()) < 0.5:
        image = image.flip(-1)
    top, left = torch.randint(0, 5, (2,)).tolist()
    return F.pad(image, (2, 2, 2, 2))[:, top : top + SIZE, left : left + SIZE]


class Images(Dataset):
    def __init__(self, count, seed, train):
        self.images, self.labels = make_images(count, seed)
        self.train = train

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index].float() / 255
        image = (image - MEAN) / STD
        if self.train:
            image = augment(image)
        return image, self.labels[index]


def make_loaders():
    train = DataLoader(Images(320, seed=1, train=True), batch_size=32, shuffle=True, drop_last=True)
    validation = DataLoader(Images(64, seed=2, train=False), batch_size=64)
    return train, validation
