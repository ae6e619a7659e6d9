"""Transports, compression, gradient buffers, and who owns the arrays that come out."""

import gc
import sys
import urllib.request

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradpool

from support import PATIENCE, fails, python, run

# Large enough for shared memory and for compression to be used.
SIZE = 100_000
TRANSPORTS = ["grpc", "shm"]


@pytest.fixture(autouse=True)
def _no_defaults(monkeypatch):
    monkeypatch.delenv("GRADPOOL_TRANSPORT", raising=False)
    monkeypatch.delenv("GRADPOOL_COMPRESSION", raising=False)


def noise(seed=0):
    return np.random.default_rng(seed).normal(size=SIZE).astype(np.float32)


def descent(client, **variables):
    """Each step subtracts the gradient."""
    variables = variables or {"w": np.zeros(SIZE, np.float32)}
    return client.model("net", variables, optimizer=gradpool.SGD(lr=1))


@pytest.mark.parametrize(
    ("asked", "environment", "used"),
    [
        (None, None, "shm"),
        (None, "grpc", "grpc"),
        ("auto", "grpc", "shm"),
        ("grpc", None, "grpc"),
        ("shm", None, "shm"),
    ],
)
def test_the_transport_is_the_one_asked_for(connect, monkeypatch, asked, environment, used):
    if environment:
        monkeypatch.setenv("GRADPOOL_TRANSPORT", environment)
    client = connect(transport=asked)
    assert_array_equal(descent(client).step({"w": noise()}, 0).variables["w"], -noise())
    assert client.transport == used


def test_a_server_may_withhold_shared_memory():
    with gradpool.Server(shared_memory=False) as server:
        with gradpool.connect(server.address) as client:
            assert client.transport == "grpc"
        with pytest.raises(gradpool.Error, match="shared memory"):
            gradpool.connect(server.address, transport="shm")


def test_an_embedded_server_serves_metrics(server):
    assert server.metrics_address is None
    with gradpool.Server(metrics="127.0.0.1:0", insecure_metrics=True) as watched:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{watched.metrics_address}/metrics", timeout=PATIENCE) as page:
            assert b"gradpool_" in page.read()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transport": 1}, "transport is 1"),
        ({"compression": True}, "compression is True"),
        ({"compression": ""}, "bfloat16, float16, int8"),
        ({"compression": "zip"}, "bfloat16, float16, int8"),
        ({"compression": "top-k:2"}, "share"),
    ],
)
def test_bad_options_are_refused(connect, options, message):
    with fails("INVALID_ARGUMENT", message):
        connect(**options)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_16_bit_compression_rounds_a_step_and_not_a_pull(connect, transport, dtype):
    def rounded(array):
        return array.astype(dtype).astype(np.float32)

    model = descent(connect(transport=transport, compression=np.dtype(dtype).name), w=noise(1))
    now = model.step({"w": noise()}, 0)
    exact = noise(1) - rounded(noise())
    assert_array_equal(now.variables["w"], rounded(exact), strict=True)
    assert_array_equal(model.pull().variables["w"], exact)
    assert_array_equal(model.state_dict()["variables"]["w"], exact)


@pytest.mark.parametrize("compression", ["int8", "top-k:0.25", "bfloat16+int8"])
def test_what_compression_leaves_out_arrives_later(connect, compression):
    model = descent(connect(transport="grpc", compression=compression))
    model.step({"w": noise()}, 0)
    assert not np.array_equal(model.pull().variables["w"], -noise())
    for step in range(1, 6):
        model.step({"w": np.zeros(SIZE, np.float32)}, step)
    assert_allclose(model.pull().variables["w"], -noise(), atol=1e-5)


def test_none_overrides_the_compression_of_the_environment(connect, monkeypatch):
    monkeypatch.setenv("GRADPOOL_COMPRESSION", "bfloat16")
    by_default, exact = (descent(connect(compression=c), w=noise()) for c in (None, "none"))
    assert not np.array_equal(by_default.step({}, 0).variables["w"], noise())
    by_default.leave()
    assert_array_equal(exact.step({}, 1).variables["w"], noise())


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_gradient_buffers_are_zeros_like_the_variables(connect, transport):
    variables = {
        "z": {"w": np.ones((3, 2)), "half": np.ones(4, ml_dtypes.bfloat16)},
        "scalar": 1.0,
        "empty": np.ones((0, 2), np.float32),
        "count": 0,
    }
    model = connect(transport=transport).model("net", variables, buffers={"count": "assign"})

    buffers = model.gradient_buffers()
    assert (list(buffers), list(buffers["z"])) == (["z", "scalar", "empty"], ["w", "half"])
    for name, initial in variables["z"].items():
        assert_array_equal(buffers["z"][name], np.zeros_like(initial), strict=True)
        buffers["z"][name][...] = 1
    assert (buffers["scalar"].shape, buffers["empty"].shape) == ((), (0, 2))

    again = model.gradient_buffers(["z"])
    assert list(again) == ["z"] and not again["z"]["w"].any()
    with fails("INVALID_ARGUMENT", "nothing"):
        model.gradient_buffers(["nothing"])


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_gradient_buffers_and_their_views_can_be_pushed_again_and_again(connect, transport):
    client = connect(transport=transport)
    model = descent(client)
    buffer = model.gradient_buffers()["w"]
    for step, view in enumerate([buffer, buffer[:], memoryview(buffer), buffer[::-1]]):
        buffer[...] = step + 1
        now = model.step({"w": view}, step)
        assert (buffer == step + 1).all()
    assert (now.variables["w"] == -10).all()

    client.close()
    del model
    gc.collect()
    buffer += 1
    assert (buffer == 5).all()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_results_stay_the_callers_own(connect, transport):
    client = connect(transport=transport)
    model, ones = descent(client), np.ones(SIZE, np.float32)
    kept = [model.step({"w": ones}, step).variables["w"] for step in range(100)]
    views = [model.step({"w": ones}, step).variables["w"][5:] for step in range(100, 110)]
    for array in kept:
        array *= 2
    assert (model.pull().variables["w"] == -110).all()
    client.close()
    assert [set(array[::1000]) for array in kept] == [{-2 * step} for step in range(1, 101)]
    assert [set(view[::1000]) for view in views] == [{-step} for step in range(101, 111)]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_fork_gives_each_process_its_own_results(server, transport):
    code = f"""
        import os, numpy as np, gradpool
        ones = np.ones({SIZE}, np.float32)
        model = gradpool.connect(transport={transport!r}).model(
            "net", {{"w": 0 * ones}}, optimizer=gradpool.SGD(lr=1))
        dropped, written, kept = (model.step({{"w": ones}}, i).variables["w"] for i in range(3))
        wait, tell = os.pipe()
        if os.fork() == 0:
            os.read(wait, 1)
            print((dropped == -1).all(), (written == -2).all(), flush=True)
            kept[...] = 7
            os._exit(0)
        del dropped
        written[...] = 7
        for step in range(3, 20):
            model.step({{"w": ones}}, step)
        os.write(tell, b"!")
        print(os.wait()[1], (kept == -3).all(), (written == 7).all())
    """
    assert run(*python(code)).split() == ["True", "True", "0", "True", "True"]


def test_the_package_keeps_neither_gradients_nor_results(client):
    model, gradient = descent(client), np.ones(10, np.float32).repeat(SIZE // 10)
    alone = sys.getrefcount(gradient)
    weights = model.step({"w": gradient}, 0).variables["w"]
    model.info()
    assert (sys.getrefcount(gradient), sys.getrefcount(weights)) == (alone, alone)
