"""What the workers send, and the weights that must come of it. workload.cc is the same in C++."""

import numpy as np

from rounds.job import Job

# A prime, so that a chunk that lands in the wrong place shows.
PERIOD = 7
_BLOCK = PERIOD << 14


class WrongResultError(Exception):
    pass


def gradient(rank: int, size: int, first: int = 0) -> np.ndarray:
    """The part of a worker's gradient that begins with its element `first`."""
    period = (rank + 1) * (1 + np.arange(first, first + PERIOD) % PERIOD)
    return np.tile(period.astype(np.float32), size // PERIOD + 1)[:size]


def row_gradients(job: Job, rank: int) -> np.ndarray:
    return gradient(rank, job.floats).reshape(-1, job.width)


def rows_of(job: Job, rank: int, round_: int) -> np.ndarray:
    """The rows that a worker names in a sparse round: distinct, and in ascending order."""
    random = np.random.default_rng([rank, round_])
    return np.sort(random.choice(job.table_rows, job.floats // job.width, replace=False))


def check_weights(job: Job, rounds: int, weights: np.ndarray) -> None:
    if weights.shape != (job.floats,):
        raise WrongResultError(f"the weights have shape {weights.shape}")
    factor = -job.lr * rounds * (job.workers + 1) / 2
    expected = factor * gradient(0, _BLOCK)
    for first in range(0, job.floats, _BLOCK):
        block = weights[first : first + _BLOCK]
        _expect(block, expected[: block.size], _tolerance(job), first, rounds)


def check_rows(job: Job, rounds: int, rank: int, rows: np.ndarray) -> None:
    """Compares the rows of a worker's last lookup with those of a plain Adagrad."""
    wanted = rows_of(job, rank, rounds - 1)
    weights = np.zeros((wanted.size, job.width))
    if rows.shape != weights.shape:
        raise WrongResultError(f"the rows have shape {rows.shape}")
    squares = np.full_like(weights, job.initial_accumulator)
    gradients = [row_gradients(job, sender) for sender in range(job.workers)]
    for round_ in range(rounds):
        sums: dict[int, np.ndarray] = {}
        for sender, sent in enumerate(gradients):
            named = rows_of(job, sender, round_)
            _, ours, theirs = np.intersect1d(wanted, named, assume_unique=True, return_indices=True)
            for row, values in zip(ours.tolist(), sent[theirs], strict=True):
                sums[row] = sums.get(row, 0) + values
        touched, total = list(sums), np.reshape(list(sums.values()), (-1, job.width))
        squares[touched] += total**2
        weights[touched] -= job.lr * total / np.sqrt(squares[touched])
    _expect(rows.ravel(), weights.ravel(), max(_tolerance(job), 1e-5), 0, rounds)


def _tolerance(job: Job) -> float:
    return 1e-6 if job.compression == "none" else 2**-8


def _expect(
    weights: np.ndarray, expected: np.ndarray, tolerance: float, first: int, rounds: int
) -> None:
    right = np.abs(weights - expected) <= tolerance * np.abs(expected)
    if not right.all():
        at = int(right.argmin())
        raise WrongResultError(
            f"weight {first + at} is {weights[at]:.9g} after {rounds} rounds, "
            f"and must be {expected[at]:.9g}"
        )
