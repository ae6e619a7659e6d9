"""What following and saving a table cost, against reading and writing it whole."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from rounds.job import positive
from rounds.report import figure, machine, print_table

import gradpool

DIM, RUNS = 16, 5


def milliseconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(RUNS):
        began = time.perf_counter()
        work()
        times.append(1e3 * (time.perf_counter() - began))
    return statistics.median(times)


def bytes_written() -> int:
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


def start_and_stop(folder: Path) -> None:
    gradpool.Server(data_dir=folder).close()


def change_a_hundredth(model: gradpool.Model, rows: int) -> None:
    ids = np.random.default_rng().choice(rows, rows // 100, replace=False)
    gradient = gradpool.IndexedSlices(ids, np.ones((len(ids), DIM), np.float32))
    model.step({"t": gradient}, model.pull().step)


def measure(rows: int, folder: Path) -> list[tuple[str, float, float]]:
    """Each figure, and the same for the whole table."""
    with gradpool.Server(data_dir=folder, checkpoint_every=float("inf")) as server:
        client = gradpool.connect(server.address)
        model = client.model("m", tables={"t": gradpool.Table(DIM)}, optimizer=gradpool.Adam())
        for ids in np.array_split(np.arange(rows), 100):
            model.lookup({"t": ids})
        first = client.checkpoint("whole")
        cursor = model.changes("t").cursor
        change_a_hundredth(model, rows)
        before = bytes_written()
        last = client.checkpoint()
        figures = [
            (
                "A checkpoint after 1% changed, MB",
                (bytes_written() - before) / 1e6,
                first.bytes / 1e6,
            ),
            (
                "changes() after 1% changed, ms",
                milliseconds(lambda: model.changes("t", cursor)),
                milliseconds(lambda: model.changes("t")),
            ),
            (
                "One of 100 parts of export_rows(), ms",
                milliseconds(lambda: model.export_rows("t", part=7, parts=100)),
                milliseconds(lambda: model.export_rows("t")),
            ),
        ]
        # The size grows with each layer, until the table is written whole again.
        while True:
            change_a_hundredth(model, rows)
            if (latest := client.checkpoint()).bytes < last.bytes:
                break
            last = latest
    restores = []
    for checkpoint in (last, first):
        name, alone = f"checkpoint-{checkpoint.number:08}", folder / f"only {checkpoint.number}"
        alone.mkdir()
        (folder / name).rename(alone / name)
        restores.append(milliseconds(partial(start_and_stop, alone)))
    return [*figures, ("A restore from the most layers, ms", restores[0], restores[1])]


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench serving", description=__doc__)
    parser.add_argument("--rows", type=positive, default=2_000_000, help="by default 2 million")
    parser.add_argument("--markdown", action="store_true", help="print the table as Markdown")
    options = parser.parse_args()
    print(f"On {machine()}.\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        figures = measure(options.rows, Path(folder))
    lines = [[title, *map(figure, (own, whole, own / whole))] for title, own, whole in figures]
    header = ["", "Figure", "The whole table", "Ratio"]
    print_table(f"{options.rows} rows", [header, *lines], options.markdown)


if __name__ == "__main__":
    main()
