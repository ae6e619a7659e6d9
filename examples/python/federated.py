"""Federated averaging in NumPy, among sites with unequal shares of Fashion-MNIST.

    python federated.py

Each site trains on its own data for a while and pushes how far it moved. The server's SGD
subtracts what is pushed, so with a rate of 1, pushing `start - end` with the site's size as its
weight makes the next weights the weighted mean of the sites' own.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

import fashion_mnist
import numpy as np

import gradpool

SITES = 5


def split_unequally(labels, rng):
    """Sites differ in size, and in their mix of classes."""
    sites = np.empty(len(labels), int)
    for label in range(10):
        shares = rng.dirichlet(np.arange(1, SITES + 1) / 2)
        sites[labels == label] = rng.choice(SITES, np.sum(labels == label), p=shares)
    return [np.flatnonzero(sites == site) for site in range(SITES)]


def train_locally(weights, images, labels, rng):
    """One pass of softmax regression."""
    w, b = weights["w"].copy(), weights["b"].copy()
    for batch in np.array_split(rng.permutation(len(labels)), len(labels) // 64):
        logits = images[batch] @ w + b
        error = np.exp(logits - logits.max(axis=1, keepdims=True))
        error /= error.sum(axis=1, keepdims=True)
        error[np.arange(len(batch)), labels[batch]] -= 1
        w -= 0.05 * images[batch].T @ error / len(batch)
        b -= 0.05 * error.mean(axis=0)
    return {"w": w, "b": b}


def open_model(client):
    variables = {"w": np.zeros((784, 10), np.float32), "b": np.zeros(10, np.float32)}
    return client.model("federated", variables, optimizer=gradpool.SGD(lr=1), start_quorum=SITES)


def run_site(address, site, images, labels, rounds):
    rng = np.random.default_rng(site)
    with gradpool.connect(address, worker=f"site-{site}") as client:
        model = open_model(client)
        now = model.pull()
        while now.step < rounds:
            trained = train_locally(now.variables, images, labels, rng)
            moved = {name: now.variables[name] - trained[name] for name in trained}
            now = model.step(moved, local_step=now.step, weight=len(labels))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    rounds = parser.parse_args().rounds
    images, labels = fashion_mnist.load("train")
    test_images, test_labels = fashion_mnist.load("t10k")
    shares = split_unequally(labels, np.random.default_rng(0))
    print("sites of", ", ".join(str(len(share)) for share in shares), "images")

    with ThreadPoolExecutor(SITES) as pool, gradpool.Server() as server:
        sites = [
            pool.submit(run_site, server.address, site, images[share], labels[share], rounds)
            for site, share in enumerate(shares)
        ]
        evaluator = open_model(gradpool.connect(server.address))
        now = evaluator.pull()
        while now.step < rounds:
            now = evaluator.pull(min_step=now.step + 1)
            guesses = (test_images @ now.variables["w"] + now.variables["b"]).argmax(axis=1)
            print(f"round {now.step}: test accuracy {np.mean(guesses == test_labels):.4f}")
        for site in sites:
            site.result()


if __name__ == "__main__":
    main()
