"""The loop of a Python worker process, which obeys the orders of team.py."""

import abc
import json
import sys
import time
from collections.abc import Callable, Iterator

from rounds.job import Job


class Worker(abc.ABC):
    """One worker of a job. That of rank 0 is made before the others, and creates the weights."""

    @abc.abstractmethod
    def rounds(self, count: int) -> Iterator[Callable[[], object]]:
        """Yields each round as a call. Only the calls are timed."""

    @abc.abstractmethod
    def check(self, rounds: int) -> None:
        """Raises unless the weights that it got last are right for so many rounds."""

    @abc.abstractmethod
    def close(self) -> None: ...


def _milliseconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return (time.perf_counter() - began) * 1e3


def obey_orders(make: Callable[[Job, int], Worker]) -> None:
    for line in sys.stdin:
        answer: dict[str, object] = {"result": None}
        try:
            match json.loads(line):
                case {"order": "open", "job": job, "ranks": [rank]}:
                    worker = make(Job(**job), rank)
                case {"order": "run", "count": count}:
                    answer["result"] = [_milliseconds(call) for call in worker.rounds(count)]
                case {"order": "check", "rounds": rounds}:
                    worker.check(rounds)
                case {"order": "close"}:
                    worker.close()
                    del worker
                case _:
                    raise ValueError(f"there is no order {line}")
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), flush=True)
