"""Installing as a user would, outside the checkout."""

import os
import shutil
import sys
import uuid
import zipfile
from pathlib import Path

import pytest

from support import ROOT, attempt, neighbours_script, python, run

pytestmark = pytest.mark.full

LONG = 3000  # Seconds, for what compiles or downloads.


def orders(neighbours):
    return [f"gradpool {neighbours}", f"{neighbours} gradpool"]


needs_micromamba = pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")


@pytest.fixture(scope="module")
def wheels():
    """For Python 3.11 and for later ones. With no micromamba there is one, for python3."""
    return [ROOT / name for name in run(ROOT / "run", "package", "wheel", timeout=LONG).split()]


def wheel_for(interpreter, wheels):
    is_oldest = run(interpreter, "-c", "import sys; print(sys.version_info < (3, 12))") == "True\n"
    return wheels[0 if is_oldest else -1]


def conda_python(folder, *packages):
    create = ["create", "--yes", "--override-channels", "--channel", "conda-forge"]
    run("micromamba", *create, "--prefix", folder, "pip", *packages, timeout=LONG)
    return folder / "bin" / "python"


def install(folder, *requirements):
    """Into a clean virtual environment, from the Python for which the wheel is built."""
    run("python3", "-m", "venv", folder)
    run(folder / "bin" / "pip", "install", *requirements, timeout=LONG)
    return folder / "bin"


def assert_demo_learns(*command, **options):
    assert float(run(*command, "demo", **options).split()[-1]) > 0.95


def test_the_wheel_works_beside_tensorflow_and_grpcio(wheels, tmp_path):
    programs = install(tmp_path / "venv", wheel_for("python3", wheels), "tensorflow-cpu", "grpcio")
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


@needs_micromamba
def test_the_wheels_are_for_old_systems_and_every_python(wheels):
    assert [wheel.name.split("-")[2:4] for wheel in wheels] == [
        ["cp311", "cp311"],
        ["cp312", "abi3"],
    ]
    assert all("manylinux_2_28" in wheel.name for wheel in wheels)


def test_the_wheels_have_the_whole_licences(wheels):
    for wheel in map(zipfile.ZipFile, wheels):
        texts = {name: wheel.read(name) for name in wheel.namelist() if "/licences/" in name}
        libraries = "grpc protobuf ssl hwy cereal cli11 json toml xxhash nanobind"
        for library in libraries.split():
            assert any(library in name and len(text) > 500 for name, text in texts.items()), library
        grpc = b"".join(text for name, text in texts.items() if "grpc" in name)
        assert b"END OF TERMS AND CONDITIONS" in grpc


@needs_micromamba
def test_the_wheel_works_beside_conda_forges_shared_grpc(wheels, tmp_path):
    interpreter = conda_python(tmp_path / "env", "python", "grpcio", "tensorflow-cpu")
    run(interpreter, "-m", "pip", "install", wheel_for(interpreter, wheels))
    for order in orders("grpc tensorflow"):
        assert run(*python(neighbours_script(order), interpreter), cwd=tmp_path) == "ok\n"


@needs_micromamba
@pytest.mark.skipif(
    not shutil.which("docker") or attempt("docker", "info").returncode != 0, reason="needs Docker"
)
def test_the_wheels_work_on_the_oldest_debian_that_its_mirrors_have(wheels, tmp_path):
    """Its own Python is too old, so conda-forge's are mounted."""
    image = f"gradpool-test-{uuid.uuid4().hex}"
    system = ["--variant=essential", "--include=libstdc++6", "bullseye", tmp_path / "root.tar"]
    run("mmdebstrap", *system, "http://deb.debian.org/debian", timeout=LONG)
    run("docker", "import", tmp_path / "root.tar", image)
    container = [
        "docker",
        "run",
        "--rm",
        "--network=none",
        f"--volume={tmp_path}:{tmp_path}",
        image,
    ]
    try:
        assert "grpc" not in run(*container, "/sbin/ldconfig", "-p")
        for name, version in (("oldest", "python=3.11"), ("newest", "python")):
            interpreter = conda_python(tmp_path / name, version)
            run(interpreter, "-m", "pip", "install", wheel_for(interpreter, wheels), timeout=LONG)
            assert run(*container, *python(neighbours_script("gradpool"), interpreter)) == "ok\n"
            assert_demo_learns(*container, interpreter.with_name("gradpool"))
    finally:
        run("docker", "image", "rm", image)
