"""make_sample.py FOLDER SHARDS writes a small checkpoint with every kind of state."""

import itertools
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

import gradpool
from gradpool import IndexedSlices


def add_ledger(client: gradpool.Client) -> None:
    """Format 1 has no place for this model's ledger, extras and exports."""
    model = client.model(
        "counts",
        {"w": np.zeros(5, np.float32), "bytes": np.array([1, 200], np.int32)},
        optimizer=gradpool.SGD(lr=1),
        buffers={"bytes": "assign"},
        start_wait=3,
        _exports={"bytes": {"variable": "bytes", "form": ("U8", [2])}},
    )
    loader, step = model.loader(5, 2, seed=7), 0
    for batch in itertools.islice(itertools.chain(loader, loader), 4):
        step = model.step({"w": -np.eye(5)[batch.indices].sum(0)}, step).step
    model.set_hyperparameters(lr=0.5)
    extra = {"form": ("I8", [2]), "kind": "int8", "data": b"\x00\xff"}
    model._edit({}, {}, {"_extra_state": extra}, None)


def add_layers(client: gradpool.Client) -> None:
    """Formats 1 and 2 have each table whole. Id 1 is evicted, 2 deleted, and 0 trained."""
    table = gradpool.Table(16, init="zeros", admit_after=2, evict_after=1, expire_after=1e9)
    model = client.model("layers", tables={"t": table}, optimizer=gradpool.SGD(lr=1))
    model.import_rows("t", range(2, 2000), np.zeros((1998, 16)))
    model.import_rows("t", [0, 1], np.zeros((2, 16)), {"idle": [0, 1]})
    client.checkpoint()
    model.delete_rows("t", [2])
    model.lookup({"t": [-1]})
    model.step({"t": IndexedSlices([0], np.ones((1, 16)))}, 0)


def train(client: gradpool.Client) -> None:
    table = gradpool.Table(
        1,
        init="zeros",
        seed=2**64 - 1,
        admit_after=2,
        evict_after=5,
        optimizer=gradpool.Adagrad(lr=1, eps=0),
    )
    model = client.model(
        "net",
        {"w": np.zeros(4, np.float32), "half": np.array([1024], ml_dtypes.bfloat16), "batches": 0},
        tables={"t": table},
        optimizer=gradpool.SGD(lr=0.5, momentum=0.5, schedule=gradpool.Schedule(warmup_steps=2)),
        groups={"slow": gradpool.Group(["half"], lr=0.25)},
        buffers={"batches": "assign"},
        quorum=1,
    )
    for step, rows in enumerate([IndexedSlices([-5, 1], [[2], [3]]), IndexedSlices([2], [[-4]])]):
        model.lookup({"t": [*rows.indices, *rows.indices]})
        model.step({"w": [1, 2, 3, 4], "half": [1], "batches": step + 1, "t": rows}, step)
    model.lookup({"t": [7]})
    model.set_hyperparameters(lr=0.125, group="slow")
    model.reconfigure(deadline=1.5)
    model.claim("eval")
    model.claim_part("epoch", 3)
    model.claim_part("epoch", 3, [0])
    add_ledger(client)

    dense = client.accumulator("dense", "float16")
    dense.set_global_step(7)
    dense.apply([1, 60000], 7)
    dense.apply([3, 60000], 7)
    sparse = client.sparse_accumulator("sparse")
    sparse.apply(IndexedSlices([0, 1], [[2], [2]]), 0)
    sparse.apply(IndexedSlices([0, 2], [[4], [6]]), 0)
    add_layers(client)


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def main(folder: str, shards: int) -> None:
    addresses = [free_address() for _ in range(shards)]
    with tempfile.TemporaryDirectory() as data:
        servers = [
            gradpool.Server(address, data_dir=data, shard=shard, shards=addresses)
            for shard, address in enumerate(addresses)
        ]
        with gradpool.connect(addresses[0], worker="sampler") as client:
            train(client)
            name = f"checkpoint-{client.checkpoint('sample').number:08}"
            shutil.copytree(Path(data, name), Path(folder, "checkpoint-00000001"))
            client.stop_server()
        for server in servers:
            server.close()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
