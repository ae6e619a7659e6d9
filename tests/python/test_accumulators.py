"""Accumulators, and the arrays that go in and come out."""

import array
import asyncio
import gc
import pickle
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gradpool

from support import PATIENCE, fails, in_threads, wait_until


class OnlyDLPack:
    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


ONE_TWO_THREE = {
    "list": [1, 2, 3],
    "tuple": (1.0, 2.0, 3.0),
    "float64": np.float64([1, 2, 3]),
    "int8": np.int8([1, 2, 3]),
    "strided": np.float32([1, 9, 2, 9, 3])[::2],
    "reversed": np.float32([3, 2, 1])[::-1],
    "big-endian": np.array([1, 2, 3], ">f4"),
    "bfloat16": np.array([1, 2, 3], ml_dtypes.bfloat16),
    "read-only": np.frombuffer(np.float32([1, 2, 3]).tobytes(), np.float32),
    "unaligned": np.frombuffer(b"x" + np.float32([1, 2, 3]).tobytes(), np.float32, offset=1),
    "buffer": array.array("f", [1, 2, 3]),
    "memoryview": memoryview(array.array("d", [1, 2, 3])),
    "dlpack": OnlyDLPack(np.float32([1, 2, 3])),
}


def test_take_gives_the_mean_and_makes_older_gradients_stale(client):
    acc = client.accumulator("g", dtype="float32", shape=[None, 2], reduction="mean")
    assert acc.apply([[1, 2]], local_step=0) is True
    assert acc.apply([[3, 6]], local_step=0) is True
    assert acc.num_accumulated == 2

    assert_array_equal(acc.take(2, timeout=30), np.float32([[2, 4]]), strict=True)

    assert acc.apply([[1, 1]], local_step=0) is False
    assert (acc.global_step, acc.num_accumulated) == (1, 0)
    acc.set_global_step(5)
    assert acc.global_step == 5


@pytest.mark.parametrize("gradient", ONE_TWO_THREE.values(), ids=ONE_TWO_THREE.keys())
def test_anything_like_an_array_is_converted(client, gradient):
    acc = client.accumulator("g", shape=[3])
    acc.apply(gradient, local_step=0)
    assert_array_equal(acc.take(1), np.float32([1, 2, 3]), strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (2, 3)])
def test_dtypes_and_shapes_come_back(client, dtype, shape):
    acc = client.accumulator("g", dtype=dtype)
    gradient = np.full(shape, 1.5, dtype, order="F")
    acc.apply(gradient, local_step=0)
    assert_array_equal(acc.take(1), gradient, strict=True)


@pytest.mark.parametrize(
    "gradient", ["123", None, [[1], [2, 3]], [1j, 2, 3], {"a": 1}, [1, 2], np.zeros([1] * 40)]
)
def test_a_bad_gradient_is_a_value_error_and_changes_nothing(client, gradient):
    acc = client.accumulator("g", shape=[3])
    with fails("INVALID_ARGUMENT") as caught:
        acc.apply(gradient, local_step=0)
    assert isinstance(caught.value, ValueError)
    assert acc.num_accumulated == 0


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"dtype": "float8"}, "float32"),
        ({"dtype": "int32"}, "int32"),
        ({"reduction": "max"}, "mean"),
        ({"shape": [-2]}, "-2"),
        ({"shape": [1.5]}, "shape"),
        ({"if_exists": "replace"}, "join"),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_a_bad_definition_is_named(client, options, named):
    with fails("INVALID_ARGUMENT", named):
        client.accumulator("g", **options)


def test_sparse_rows_are_coalesced_and_each_divided_by_its_own_count(client):
    rows = client.sparse_accumulator("e", shape=[1000, 1])
    rows.apply(gradpool.IndexedSlices([1, 0], [[2], [2]]), local_step=0)
    rows.apply(gradpool.IndexedSlices(np.int32([0, 2]), [[4], [6]], [1000, 1]), local_step=0)
    rows.apply(gradpool.IndexedSlices([], []), local_step=0)

    taken = rows.take(3)

    assert_array_equal(taken.indices, np.int64([0, 1, 2]), strict=True)
    assert_array_equal(taken.values, np.float32([[3], [2], [6]]), strict=True)
    assert taken.dense_shape == (1000, 1)


@pytest.mark.parametrize("indices", [[0.5], [2**63], [2**70], [1000], [[0]]])
def test_an_index_is_never_bent_into_another(client, indices):
    rows = client.sparse_accumulator("e", shape=[1000, 1])
    with fails("INVALID_ARGUMENT"):
        rows.apply(gradpool.IndexedSlices(indices, [[1]]), local_step=0)


def test_the_caller_owns_what_it_sent_and_what_it_got(client):
    acc = client.accumulator("g")
    gradient = np.ones(2_000_000, np.float32)
    acc.apply(gradient, local_step=0)
    gradient[:] = 7
    first = acc.take(1)
    acc.apply(gradient, local_step=1)
    second = acc.take(1)
    second += 1
    client.close()

    assert (first == 1).all()
    assert (second == 8).all()


def test_a_sent_array_is_let_go(client):
    acc = client.accumulator("g")
    gradient = np.ones(2_000_000, np.float32)
    acc.apply(gradient, local_step=0)
    watched = weakref.ref(gradient)
    del gradient
    gc.collect()
    wait_until(lambda: acc.num_accumulated == 1 and watched() is None)


def test_a_take_that_times_out_says_why_and_consumes_nothing(client):
    acc = client.accumulator("g")
    acc.apply(3, local_step=0)
    with fails("DEADLINE_EXCEEDED", "1 of 2") as caught:
        acc.take(2, timeout=0.2)
    assert isinstance(caught.value, TimeoutError)
    assert acc.take(1) == 3


def test_errors_survive_pickling(client):
    client.accumulator("g")
    with fails("ALREADY_EXISTS") as caught:
        client.accumulator("g", if_exists="error")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.code, str(copy)) == (
        gradpool.Error,
        "ALREADY_EXISTS",
        str(caught.value),
    )


def test_a_waiting_take_leaves_other_threads_running(client):
    acc = client.accumulator("g", reduction="sum")
    taken = acc.take_async(400)
    wait_until(lambda: acc.num_waiting == 1)
    in_threads(4, lambda _: [acc.apply(1, local_step=0) for _ in range(100)])
    assert taken.result(PATIENCE) == 400


def test_a_cancelled_take_consumes_nothing(client):
    acc = client.accumulator("g")
    taken = acc.take_async(1)
    wait_until(lambda: acc.num_waiting == 1)

    assert taken.cancel()

    acc.apply(5, local_step=0)
    assert acc.take(1) == 5


def test_a_future_can_be_awaited(client):
    acc = client.accumulator("g")

    async def main():
        taken = acc.take_async(1)
        acc.apply(2, local_step=0)
        return await taken

    assert asyncio.run(main()) == 2
