"""Installing as a user would, outside the checkout."""

import os
import shutil
import sys
import uuid
from pathlib import Path

import pytest

from support import ROOT, attempt, neighbours_script, python, run

pytestmark = pytest.mark.full

LONG = 3000  # Seconds, for what compiles or downloads.


def orders(neighbours):
    return [f"gradpool {neighbours}", f"{neighbours} gradpool"]


@pytest.fixture(scope="module")
def wheel():
    return ROOT / run(ROOT / "run", "package", "wheel", timeout=LONG).strip()


def install(folder, *requirements):
    """Into a clean virtual environment, from the Python for which the wheel is built."""
    run("python3", "-m", "venv", folder)
    run(folder / "bin" / "pip", "install", *requirements, timeout=LONG)
    return folder / "bin"


def assert_demo_learns(*command, **options):
    assert float(run(*command, "demo", **options).split()[-1]) > 0.95


def test_the_wheel_works_beside_tensorflow_and_grpcio(wheel, tmp_path):
    programs = install(tmp_path / "venv", wheel, "tensorflow-cpu", "grpcio")
    assert_demo_learns(programs / "gradpool", cwd=tmp_path)
    for order in orders("tensorflow grpc"):
        assert run(*python(neighbours_script(order), programs / "python"), cwd=tmp_path) == "ok\n"


def test_a_git_url_installs(tmp_path, monkeypatch):
    # As if it were active: where build/venv is from conda-forge, it has another protobuf.
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    programs = install(tmp_path / "venv", f"git+{ROOT.as_uri()}", "grpcio")
    assert_demo_learns(programs / "gradpool", cwd=tmp_path)
    for order in orders("grpc"):
        assert run(*python(neighbours_script(order), programs / "python"), cwd=tmp_path) == "ok\n"


@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_the_wheel_works_beside_conda_forges_shared_grpc(wheel, tmp_path):
    version = run("python3", "-c", "import sys; print(*sys.version_info[:2], sep='.')").strip()
    channel = ["--override-channels", "--channel", "conda-forge"]
    packages = [f"python={version}", "pip", "grpcio", "tensorflow-cpu"]
    run(
        "micromamba",
        "create",
        "--yes",
        "--prefix",
        tmp_path / "env",
        *channel,
        *packages,
        timeout=LONG,
    )
    interpreter = tmp_path / "env" / "bin" / "python"
    run(interpreter, "-m", "pip", "install", wheel)
    for order in orders("grpc tensorflow"):
        assert run(*python(neighbours_script(order), interpreter), cwd=tmp_path) == "ok\n"


@pytest.mark.skipif(
    not shutil.which("docker") or attempt("docker", "info").returncode != 0, reason="needs Docker"
)
def test_the_wheel_works_in_a_container_that_has_no_grpc(wheel, tmp_path):
    image = f"gradpool-test-{uuid.uuid4().hex}"
    system = ["--variant=essential", "--include=python3-venv,libstdc++6", "bookworm"]
    run("mmdebstrap", *system, tmp_path / "root.tar", timeout=LONG)
    run("docker", "import", tmp_path / "root.tar", image)
    wheels = tmp_path / "wheels"
    run(sys.executable, "-m", "pip", "download", "--dest", wheels, wheel, timeout=LONG)
    script = """
        set -e
        if ldconfig -p | grep -E 'grpc|protobuf|absl'; then exit 1; fi
        python3 -m venv /venv
        /venv/bin/pip install --quiet --no-index --find-links /wheels gradpool
        /venv/bin/python -c 'import gradpool; gradpool.connect(gradpool.Server().address).info()'
        /venv/bin/gradpool "$0"
    """
    container = ["docker", "run", "--rm", "--network=none", f"--volume={wheels}:/wheels:ro", image]
    try:
        assert_demo_learns(*container, "sh", "-c", script)
    finally:
        run("docker", "image", "rm", image)
