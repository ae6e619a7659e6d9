"""TLS and tokens through the package and `gradpool run`."""

import shlex

import pytest

import gradpool

from support import GRADPOOL, fails, python, run

WORKER = """
    import gradpool
    model = gradpool.connect().model("net", variables={"w": 0}, optimizer=gradpool.SGD(lr=1))
    print(model.step({"w": 2}, local_step=0).variables["w"])
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A server's arguments. Its certificate is its own authority."""
    folder = tmp_path_factory.mktemp("keys")
    request = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout tls_key -out tls_cert"
    )
    run(*shlex.split(request), cwd=folder)
    (folder / "token_file").write_text("s3cret\n")
    (folder / "read_token_file").write_text("look\n")
    return {path.name: path for path in folder.iterdir()}


def test_a_worker_trains_and_an_evaluator_only_reads(files):
    cert = files["tls_cert"]
    tls = {"ca_file": cert, "cert_file": cert, "key_file": files["tls_key"]}
    with gradpool.Server(**files, tls_client_ca=cert, tls_ca=cert) as server:
        worker = gradpool.connect(server.address, token="s3cret", **tls)
        model = worker.model("net", variables={"w": 0}, optimizer=gradpool.SGD(lr=1))
        model.step({"w": 2}, local_step=0)
        assert "s3cret" not in repr([server, worker, model, worker.info()])

        seen = gradpool.connect(server.address, token="look", **tls).model("net")
        assert seen.pull().variables["w"] == -2
        with fails("PERMISSION_DENIED", "read-only"):
            seen.push({"w": 1}, local_step=1)
        with fails("UNAUTHENTICATED", "the token is wrong"):
            gradpool.connect(server.address, token="other", **tls)
        with fails("UNAUTHENTICATED", "a client certificate is needed"):
            gradpool.connect(server.address, token="s3cret", ca_file=cert)
        with fails("UNAUTHENTICATED", "it uses TLS, but this end does not"):
            gradpool.connect(server.address, token="s3cret")


@pytest.mark.parametrize("token", [b"s3cret", "s3cret\udcff", "s3cret s3cret", ""])
def test_a_malformed_token_is_refused_and_not_shown(server, token):
    with fails("INVALID_ARGUMENT", "token") as caught:
        gradpool.connect(server.address, token=token)
    assert "s3cret" not in str(caught.value)


def test_run_gives_its_workers_what_they_need(files):
    flags = [f"--{name.replace('_', '-')}={path}" for name, path in files.items()]
    assert run(*GRADPOOL, "run", *flags, "--", *python(WORKER)) == "[0] -2.0\n"
