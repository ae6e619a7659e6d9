"""Takes a table from training to production, with a net that sorts WordNet's glosses by topic.

    python serving.py

It trains while a second process serves the net and follows its changes. Then it starts a wider net
from the first, and deletes some words. The text is read from where Debian's wordnet-base puts it,
or from $WORDNET.
"""

import itertools
import multiprocessing
import os
import random
import re
import secrets
import tempfile
import zlib
from collections.abc import Iterable
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch import nn

import gradpool
import gradpool.torch

FOLDER = Path(os.environ.get("WORDNET", "/usr/share/wordnet"))
TOPICS, DIM, BATCH = 45, 32, 256

Example = tuple[str, int]  # A gloss and its topic.


def read_examples() -> list[Example]:
    files = [FOLDER / f"data.{kind}" for kind in ("adj", "adv", "noun", "verb")]
    entries = (line.partition("|") for file in files for line in file.read_text().splitlines())
    return [(gloss, int(head.split()[1])) for head, _, gloss in entries if gloss]


def ids_of(words: Iterable[str]) -> list[int]:
    return [zlib.crc32(word.encode()) for word in words]


def bags_of(texts: list[list[str]]) -> tuple[torch.Tensor, torch.Tensor]:
    ids = torch.tensor(ids_of(itertools.chain(*texts)), dtype=torch.int64)
    return ids, torch.tensor([0, *itertools.accumulate(map(len, texts[:-1]))])


class Net(nn.Module):
    """The wide net also has a table of pairs of words, whose rows start as zeros."""

    def __init__(self, is_wide: bool = False) -> None:
        super().__init__()
        rows = gradpool.Adagrad(lr=0.1, rowwise=True)
        self.words = gradpool.torch.EmbeddingBag(DIM, optimizer=rows)
        self.pairs = None
        if is_wide:
            self.pairs = gradpool.torch.EmbeddingBag(
                DIM, optimizer=rows, init="zeros", admit_after=2
            )
        width = 256 if is_wide else 64
        self.head = nn.Sequential(nn.Linear(DIM, width), nn.ReLU(), nn.Linear(width, TOPICS))

    def forward(self, glosses: list[str]) -> torch.Tensor:
        texts = [re.findall(r"\w+", gloss.lower()) for gloss in glosses]
        features = self.words(*bags_of(texts))
        if self.pairs is not None:
            pairs = [list(map(" ".join, itertools.pairwise(words))) for words in texts]
            features = features + self.pairs(*bags_of(pairs))
        return self.head(features)


def serve(address: str, token: str, requests: Connection) -> None:
    """Answers each list of glosses with a step and that step's scores, until it is sent None."""
    net = Net()
    client = gradpool.connect(address, token=token)
    with gradpool.torch.Reader(net, "today", client=client, every=0.05) as reader, torch.no_grad():
        while (glosses := requests.recv()) is not None:
            with reader.hold():
                requests.send((reader.step, net(glosses).numpy()))


def ask(serving: Connection, glosses: list[str]) -> tuple[int, torch.Tensor]:
    serving.send(glosses)
    step, scores = serving.recv()
    return step, torch.from_numpy(scores)


def accuracy(scores: torch.Tensor, examples: list[Example]) -> float:
    return (
        (scores.argmax(1) == torch.tensor([topic for _, topic in examples])).float().mean().item()
    )


def join(
    client: gradpool.Client, net: Net, name: str, warm_start: str | None = None
) -> gradpool.torch.DistributedOptimizer:
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    return gradpool.torch.DistributedOptimizer(
        optimizer, net, name, client=client, warm_start=warm_start
    )


def train(net: Net, optimizer: torch.optim.Optimizer, data: list[Example], steps: int) -> None:
    for _ in range(steps):
        glosses, topics = zip(*random.sample(data, BATCH), strict=True)
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(list(glosses)), torch.tensor(topics)).backward()
        optimizer.step()


def show(client: gradpool.Client, address: str, read_token: str) -> None:
    data = read_examples()
    held_out = data[::20]
    del data[::20]
    questions = [gloss for gloss, _ in held_out]

    net = Net()
    today = join(client, net, "today")
    processes = multiprocessing.get_context("spawn")
    serving, requests = processes.Pipe()
    processes.Process(target=serve, args=[address, read_token, requests], daemon=True).start()
    requests.close()
    for steps in (0, 50, 250, 500):
        train(net, today, data, steps)
        step, scores = ask(serving, questions)
        print(f"served at step {step}: accuracy {accuracy(scores, held_out):.3f}")

    for name, source in (("from scratch", None), ("from today", "today")):
        wide = Net(is_wide=True)
        tomorrow = join(client, wide, name, source)
        train(wide, tomorrow, data, 50)
        with torch.no_grad():
            print(f"wide net {name}, 50 steps: accuracy {accuracy(wide(questions), held_out):.3f}")
    print(f"it copied {tomorrow.model.warm_start.copied}")

    words = ["genus", "city", "drug"]
    print(f"topics of {words}: {ask(serving, words)[1].argmax(1).tolist()}")
    today.model.delete_rows("words", ids_of(words))
    unknown = ask(serving, ["neverseenbefore"] * len(words))[1]
    while not torch.equal(scores := ask(serving, words)[1], unknown):
        pass  # The serving process looks for changes every 0.05 s.
    print(f"once deleted, they are served as any unknown word: {scores.argmax(1).tolist()}")
    serving.send(None)


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        full, read = Path(folder, "token"), Path(folder, "read-token")
        for file in (full, read):
            file.write_text(secrets.token_hex())
        with gradpool.Server(token_file=full, read_token_file=read) as server:
            client = gradpool.connect(server.address, token=full.read_text())
            show(client, server.address, read.read_text())


if __name__ == "__main__":
    main()
