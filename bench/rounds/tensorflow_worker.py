"""A task of a TensorFlow cluster that takes rounds through conditional accumulators.

    tensorflow_worker.py RANK|ps WORKERS

The scheme is that of SyncReplicasOptimizer: workers push and wait for a token, and a thread of the
first one takes the gradient, applies it and hands out the tokens. All of a worker's round is one
call, and neither gradients nor weights pass through Python.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator

import tensorflow.compat.v1 as tf

from rounds import workload
from rounds.job import Job
from rounds.worker import Worker, obey_orders

FIRST_PORT = 7600  # The network namespace is the benchmark's own.
SERVER = "/job:ps/task:0"
NEVER_STALE = 2**62


class Parameters:
    """The server's side of the graph. Tasks share it by its names."""

    def __init__(self, job: Job) -> None:
        shape = [job.table_rows, job.width] if job.table_rows else [job.floats]
        self.weights = tf.Variable(lambda: tf.zeros(shape), name="weights")
        if job.table_rows:
            self.accumulator = tf.SparseConditionalAccumulator(
                tf.float32, shape, shared_name="gradients", reduction_type="SUM"
            )
            taken = self.accumulator.take_indexed_slices_grad(job.workers)
            optimizer = tf.train.AdagradOptimizer(job.lr, job.initial_accumulator)
        else:
            self.accumulator = tf.ConditionalAccumulator(tf.float32, shape, shared_name="gradients")
            taken = self.accumulator.take_grad(job.workers)
            optimizer = tf.train.GradientDescentOptimizer(job.lr)
        # With one queue for all, a fast worker could take another's token.
        self.tokens = [
            tf.FIFOQueue(1, tf.bool, shapes=[], shared_name=f"tokens_{rank}")
            for rank in range(job.workers)
        ]
        with tf.control_dependencies([optimizer.apply_gradients([(taken, self.weights)])]):
            self.take_step = tf.group([queue.enqueue(True) for queue in self.tokens])
        self.initialize = tf.variables_initializer([self.weights, *optimizer.variables()])

    def exchange(self, rank: int, gradient: tf.Tensor, ids: tf.Tensor | None) -> tf.Tensor:
        sent = [gradient] if ids is None else [ids, gradient]
        with tf.control_dependencies([self.accumulator.apply_grad(*sent, local_step=NEVER_STALE)]):
            stepped = self.tokens[rank].dequeue()
        with tf.control_dependencies([stepped]):
            return self.weights.read_value() if ids is None else self.weights.sparse_read(ids)


class TensorFlow(Worker):
    def __init__(self, target: str, job: Job, rank: int) -> None:
        self.target, self.job, self.rank = target, job, rank
        self.done = 0
        sparse = job.table_rows > 0
        values = (
            workload.row_gradients(job, rank) if sparse else workload.gradient(rank, job.floats)
        )
        with tf.Graph().as_default(), tf.device(f"/job:worker/task:{rank}"):
            with tf.device(SERVER):
                server = Parameters(job)
            given = tf.placeholder(tf.float32, values.shape)
            gradient = tf.Variable(given, name="gradient")
            self.received = tf.Variable(given, name="received")
            ids = tf.placeholder(tf.int64, values.shape[:1]) if sparse else None
            sent = gradient.read_value()
            with tf.device(SERVER):
                fresh = server.exchange(rank, sent, ids)
            keep = self.received.assign(fresh, read_value=False)  # It takes the buffer over.
            self.session = tf.Session(target)
        self.session.run(gradient.initializer, {given: values})
        if rank == 0:
            self.session.run(server.initialize)
        self.round = self.session.make_callable(keep, [ids] if sparse else [])
        self.take_step = self.session.make_callable(server.take_step)

    def take_steps(self, count: int) -> None:
        for _ in range(count):
            self.take_step()

    def rounds(self, count: int) -> Iterator[Callable[[], object]]:
        feeds = [
            [workload.rows_of(self.job, self.rank, self.done + i)] if self.job.table_rows else []
            for i in range(count)
        ]
        chief = threading.Thread(target=self.take_steps, args=[count if self.rank == 0 else 0])
        chief.start()
        for feed in feeds:
            yield functools.partial(self.round, *feed)
        chief.join()
        self.done += count

    def check(self, rounds: int) -> None:
        received = self.session.run(self.received)
        if self.job.table_rows:
            workload.check_rows(self.job, rounds, self.rank, received)
        else:
            workload.check_weights(self.job, rounds, received)

    def close(self) -> None:
        self.session.close()
        if self.rank == 0:
            tf.Session.reset(self.target)  # Frees the variables and queues of every task.


def main(role: str, workers: int) -> None:
    tf.disable_eager_execution()
    tf.logging.set_verbosity(tf.logging.ERROR)
    server, *others = (f"127.0.0.1:{FIRST_PORT + i}" for i in range(workers + 1))
    cluster = {"ps": [server], "worker": others}
    if role == "ps":
        tf.distribute.Server(cluster, "ps", 0).join()
    else:
        task = tf.distribute.Server(cluster, "worker", int(role))
        obey_orders(functools.partial(TensorFlow, task.target))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
