"""Four workers train a small language model by local steps, as they would over slow links.

    python local_steps.py

Each has its own AdamW. A quarter of the model at a time is merged in the background, in 4 bits a
weight, and no worker waits for that. This process runs the server, scores the job's weights as they
change, and draws their loss against time.
"""

import argparse
import multiprocessing
import sys
import time
from multiprocessing.connection import wait
from pathlib import Path

import loss_chart
import torch
from language_model import RATE, TOKENS, Net, Text, rate_factor

import gradpool.torch

WORKERS = 4
SECONDS_A_SCORE = 3


def train(address: str, rank: int, steps: int) -> None:
    torch.set_num_threads(1)
    text, generator = Text(), torch.Generator().manual_seed(rank)
    net = Net()
    optimizer = gradpool.torch.LocalOptimizer(
        torch.optim.AdamW(net.parameters(), lr=RATE, fused=True),
        net,
        name="lm",
        every=16,
        fragments=4,
        wait=False,
        compression="int4",
        address=address,
        transport="grpc",  # As between machines.
        start_quorum=WORKERS,
    )
    optimizer.attach(torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: rate_factor(s, steps)))
    while optimizer.local_step < steps:
        optimizer.zero_grad()
        net(text.batch(generator)).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step(weight=TOKENS)
    optimizer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000, help="of each worker")
    parser.add_argument("--chart", type=Path, default=Path("loss.svg"), metavar="SVG")
    options = parser.parse_args()
    torch.set_num_threads(1)
    text, curve = Text(), []

    with gradpool.Server() as server, gradpool.connect(server.address) as client:
        spawn = multiprocessing.get_context("spawn")
        workers = [
            spawn.Process(target=train, args=(server.address, rank, options.steps), daemon=True)
            for rank in range(WORKERS)
        ]
        began = time.monotonic()
        for worker in workers:
            worker.start()
        running, scored = workers, None
        while running:
            wait([worker.sentinel for worker in running], SECONDS_A_SCORE)
            running = [worker for worker in running if worker.is_alive()]
            try:
                now = client.model("lm").pull()
            except gradpool.NotFoundError:  # No worker has made it yet.
                continue
            if now.step != scored:
                scored = now.step
                seconds, loss = time.monotonic() - began, text.held_out_loss(now.variables)
                print(f"{seconds:5.0f} s, merge {now.step}: held-out loss {loss:.4f}", flush=True)
                curve.append((seconds, loss))
    if any(worker.exitcode for worker in workers):
        sys.exit("A worker failed.")

    title = f"{WORKERS} workers train a language model by local steps"
    options.chart.write_text(loss_chart.draw(title, {"wait=False, int4": curve}))
    print(f"The chart is in {options.chart}")


if __name__ == "__main__":
    main()
