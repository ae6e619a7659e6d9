"""Trains a small convolutional net on part of Fashion-MNIST, and resumes from checkpoint.pt.

gradpool run -n 4 -- python train_gradpool.py
"""

import argparse
from pathlib import Path

import fashion_mnist
import torch
from torch import nn
from torch.utils.data import TensorDataset

import gradpool.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=5)
epochs = parser.parse_args().epochs
checkpoint = Path("checkpoint.pt")

data = TensorDataset(*map(torch.from_numpy, fashion_mnist.load("train", 4000)))
test_images, test_labels = map(torch.from_numpy, fashion_mnist.load("t10k", 2000))
loader = gradpool.torch.ElasticLoader(data, batch_size=32)

net = nn.Sequential(
    nn.Unflatten(1, (1, 28, 28)),
    nn.Conv2d(1, 16, 5, stride=2),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(16 * 12 * 12, 10),
)
optimizer = torch.optim.AdamW(net.parameters(), lr=2e-3)
optimizer = gradpool.torch.DistributedOptimizer(optimizer, net, name="fashion", max_norm=1.0)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=100, gamma=0.5)
optimizer.attach(scheduler)
parts = {"net": net, "optimizer": optimizer, "scheduler": scheduler}

first_epoch = 0
if checkpoint.exists():
    saved = torch.load(checkpoint)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    first_epoch = saved["epoch"] + 1

for epoch in range(first_epoch, epochs):
    loader.set_epoch(epoch)
    net.train()
    for images, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step(weight=len(labels))
        scheduler.step()

    with optimizer.task(f"end of epoch {epoch}") as mine:
        if not mine:
            continue
        net.eval()
        with torch.no_grad():
            accuracy = (net(test_images).argmax(1) == test_labels).float().mean()
        print(f"epoch {epoch}: accuracy {accuracy:.4f}")
        saved = {name: part.state_dict() for name, part in parts.items()}
        torch.save({"epoch": epoch, **saved}, checkpoint.with_suffix(".new"))
        checkpoint.with_suffix(".new").replace(checkpoint)
