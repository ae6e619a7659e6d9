"""Stock grpcio, as a client and as a neighbour in the process."""

import shutil
import sys

import pytest
from numpy.testing import assert_allclose

from support import ROOT, neighbours_script, python, run


def test_a_generated_client_trains_a_model(server, client, tmp_path):
    protos = sorted((ROOT / "proto").glob("gradpool/v1/*.proto"))
    outputs = [f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"]
    run(sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}", *outputs, *protos)
    # The generated package then hides ours.
    (tmp_path / "gradpool" / "__init__.py").touch()
    script = shutil.copy(ROOT / "tests" / "python" / "stock_client.py", tmp_path)

    run(sys.executable, script, server.address)

    now = client.model("line").pull()
    assert now.step == 50
    assert_allclose(now.variables["w"], [2, -3], atol=1e-4)


@pytest.mark.parametrize("order", ["gradpool grpc torch", "torch grpc gradpool"])
def test_either_order_of_imports_works(order):
    assert run(*python(neighbours_script(order))) == "ok\n"
