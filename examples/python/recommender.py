"""Predicts ratings from a user's id, an item's id and the item's tags, on made-up data.

    gradpool run -n 2 -- python recommender.py

The ids are 64-bit hashes. Their rows live in the server's tables, and a worker holds only those of
its batch.
"""

import torch
from torch import nn

import gradpool
import gradpool.torch

USERS, ITEMS, TAGS, DIM, STEPS = 2000, 500, 50, 16, 600


class World:
    """Hidden tastes, the same on every worker, from which ratings are drawn."""

    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        self.user_ids = torch.randint(2**63 - 1, (USERS,), generator=generator)
        self.item_ids = torch.randint(2**63 - 1, (ITEMS,), generator=generator)
        self.tags = torch.randint(TAGS, (ITEMS, 3), generator=generator)
        self.tastes = torch.randn(USERS, 4, generator=generator)
        self.traits = torch.randn(TAGS, 4, generator=generator)[self.tags].mean(1)
        self.traits += 0.3 * torch.randn(ITEMS, 4, generator=generator)

    def sample(self, size):
        users, items = torch.randint(USERS, (size,)), torch.randint(ITEMS, (size,))
        ratings = 3 + (self.tastes[users] * self.traits[items]).sum(1) + 0.1 * torch.randn(size)
        return (self.user_ids[users], self.item_ids[items], self.tags[items]), ratings


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        options = {"init_scale": 0.1, "optimizer": gradpool.Adagrad(lr=0.2, rowwise=True)}
        self.users = gradpool.torch.Embedding(DIM, max_rows=1_000_000, **options)
        self.items = gradpool.torch.Embedding(DIM, **options)
        self.tags = gradpool.torch.EmbeddingBag(DIM, mode="mean", **options)
        self.head = nn.Linear(DIM, 1)

    def forward(self, users, items, tags):
        user, item, tag = gradpool.torch.lookup(
            {self.users: users, self.items: items, self.tags: tags}
        )
        return 3 + self.head(user * (item + tag)).squeeze(1)


def main():
    world, net = World(), Recommender()
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    optimizer = gradpool.torch.DistributedOptimizer(optimizer, net, name="recommender")
    torch.seed()

    while optimizer.global_step < STEPS:
        features, ratings = world.sample(256)
        loss = nn.functional.mse_loss(net(*features), ratings)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(metrics={"loss": loss})
        if optimizer.global_step % 100 == 0 and optimizer.claim(f"log {optimizer.global_step}"):
            print(f"step {optimizer.global_step}: loss {optimizer.result.metrics['loss']:.3f}")

    if optimizer.claim("test"):
        features, ratings = world.sample(10_000)
        with torch.no_grad():
            error = nn.functional.mse_loss(net(*features), ratings).sqrt()
        print("rows:", optimizer.model.info().table_rows)
        print(f"test error {error:.3f}, where guessing gives {ratings.std():.3f}")


if __name__ == "__main__":
    main()
