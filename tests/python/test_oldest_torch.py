"""The tests of gradpool.torch, under the oldest PyTorch that the package claims."""

import re
import shutil
import tomllib

import pytest

from support import ROOT, run

pytestmark = pytest.mark.full

LONG = 3000  # Seconds.


def install(folder, version):
    """conda-forge's build is for the CPU alone. PyPI's brings gigabytes of CUDA."""
    if shutil.which("micromamba"):
        create = ["create", "--yes", "--override-channels", "--channel", "conda-forge"]
        packages = ["python=3.11", "pip", "numpy", f"pytorch-cpu={version}"]
        run("micromamba", *create, "--prefix", folder, *packages, timeout=LONG)
        lacking = []
    else:
        run("python3", "-m", "venv", folder)
        lacking = ["numpy", f"torch=={version}.*"]
    interpreter, requirements = folder / "bin/python", ROOT / "tests/python/requirements.txt"
    run(interpreter, "-m", "pip", "install", "-r", requirements, *lacking, timeout=LONG)
    return interpreter


def test_the_oldest_pytorch_passes(tmp_path, monkeypatch):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    version = re.fullmatch(r"torch>=(.*)", project["optional-dependencies"]["torch"][0])[1]
    interpreter = install(tmp_path / "env", version)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "build/python"))
    assert run(interpreter, "-c", "import torch; print(torch.__version__)").startswith(version)
    files = sorted((ROOT / "tests/python").glob("test_torch*.py"))
    run(interpreter, "-m", "pytest", "--quiet", "-m", "not full", *files, timeout=LONG)
