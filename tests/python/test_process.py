"""Signals, exits, forks and servers that are not there."""

import pickle
import signal
import socket
import subprocess

import pytest

import gradpool

from support import PATIENCE, attempt, fails, python, run, wait_until


def test_ctrl_c_interrupts_a_wait_and_the_client_goes_on(client, spawn):
    acc = client.accumulator("g")
    child = spawn(
        *python("""
            import signal, gradpool
            signal.signal(signal.SIGINT, signal.default_int_handler)
            acc = gradpool.connect().accumulator("g")
            try:
                acc.take(1)
            except KeyboardInterrupt:
                acc.apply(3, local_step=0)
                print("interrupted, then took", acc.take(1))
        """)
    )
    wait_until(lambda: acc.num_waiting == 1)
    child.send_signal(signal.SIGINT)
    assert child.communicate(timeout=PATIENCE)[0] == "interrupted, then took 3.0\n"


def test_a_signal_handler_may_use_the_client(server):
    code = """
        import signal, gradpool
        acc = gradpool.connect().accumulator("g")
        signal.signal(signal.SIGALRM, lambda *_: acc.apply(4, local_step=0))
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        print(acc.take(1))
    """
    assert run(*python(code)) == "4.0\n"


def test_exit_waits_for_no_call_in_progress():
    code = """
        import threading, numpy, gradpool
        acc = gradpool.connect(gradpool.Server().address).accumulator("g")
        waiting = [acc.take_async(10**9) for _ in range(3)]

        def busy():
            while True:
                try:
                    acc.apply(numpy.ones(1000), local_step=0)
                except gradpool.Error:
                    pass

        for _ in range(3):
            threading.Thread(target=busy, daemon=True).start()
        while acc.num_waiting < 3 or acc.num_accumulated < 50:
            pass
        raise SystemExit(7)
    """
    for _ in range(5):
        result = attempt(*python(code))
        assert (result.returncode, result.stderr) == (7, "")


def test_exit_does_not_wait_for_a_frozen_server(spawn):
    daemon = spawn(
        *python("import gradpool; print(gradpool.Server().address, flush=True); input()"),
        stdin=subprocess.PIPE,
    )
    code = f"""
        import os, signal, gradpool
        client = gradpool.connect({daemon.stdout.readline().strip()!r})
        client.model("net", variables={{"w": 0}}, optimizer=gradpool.SGD()).step({{"w": 1}}, 0)
        os.kill({daemon.pid}, signal.SIGSTOP)
    """
    run(*python(code))


def test_a_forked_child_gets_an_error_and_does_no_harm():
    code = """
        import os, sys, gradpool
        server = gradpool.Server()
        model = gradpool.connect(server.address).model(
            "net", variables={"w": 0}, optimizer=gradpool.SGD(lr=1))
        model.step({"w": 1}, local_step=0)
        if os.fork() == 0:
            for call in (model.pull, lambda: model.pull_async().result(), gradpool.Server,
                         lambda: gradpool.connect(server.address)):
                try:
                    call()
                except gradpool.Error as error:
                    print("fork" in str(error) and "spawn" in str(error))
            sys.exit(0)
        print(os.wait()[1], model.info().workers[0].holds_lease)
        print(model.step({"w": 1}, local_step=1).variables["w"])
    """
    assert run(*python(code)).split() == ["True"] * 4 + ["0", "True", "-2.0"]


def test_a_client_cannot_be_pickled(client):
    with fails("INVALID_ARGUMENT", "address"):
        pickle.dumps(client)


def test_a_missing_server_is_a_connection_error():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with fails("UNAVAILABLE", address) as caught:
            gradpool.connect(address, timeout=0.3)
    assert isinstance(caught.value, ConnectionError)


def test_closing_a_client_ends_its_waits(client):
    acc = client.accumulator("g")
    taken = acc.take_async(1)
    wait_until(lambda: acc.num_waiting == 1)
    client.close()
    with fails("CANCELLED"):
        taken.result(PATIENCE)


def test_a_warning_that_is_an_error_is_raised_by_its_call(client):
    client.model("net", variables={"w": 0})
    with pytest.raises(gradpool.GradpoolWarning, match="backups"):
        client.model("net", variables={"w": 0}, backups=1)


def test_an_unknown_transport_is_refused(server):
    gradpool.connect(transport="grpc").close()
    with fails("INVALID_ARGUMENT", "auto, grpc or shm"):
        gradpool.connect(transport="pigeon")


def test_an_embedded_server_keeps_to_its_memory():
    with gradpool.Server(max_memory="1MiB") as small, gradpool.connect(small.address) as client:
        assert client.info().memory_limit == 2**20
        with fails("RESOURCE_EXHAUSTED", "max-memory"):
            client.model("net", variables={"w": [0.0] * 2**20})


def test_the_package_loads_without_pytorch():
    code = """
        import sys
        sys.modules["torch"] = None
        import gradpool
        try:
            gradpool.torch
        except ImportError as error:
            print(error)
    """
    assert "needs PyTorch" in run(*python(code))
