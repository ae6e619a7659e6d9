"""A user's project that fetches gradpool from a git URL."""

import json
import os
import shutil
from pathlib import Path

import pytest

from containers import LONG
from support import ROOT, run

pytestmark = pytest.mark.full

HERE = Path(__file__).parent


@pytest.fixture
def build(tmp_path):
    """The project's build folder, configured. The repository has this tree, committed or not."""
    repository = tmp_path / "gradpool.git"
    run("git", "init", "--bare", "--initial-branch=main", repository)
    git = ["git", "--git-dir", repository, "--work-tree", ROOT]
    run(*git, "add", "--all", cwd=ROOT)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, *author, "commit", "--no-gpg-sign", "--no-verify", "--message=Test")

    project = shutil.copytree(HERE / "consumer", tmp_path / "consumer")
    options = [f"-DGRADPOOL_URL={repository.as_uri()}", "-DCMAKE_BUILD_TYPE=Release"]
    options += ["-GNinja", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
    run("cmake", "-S", project, "-B", project / "build", *options)
    return project / "build"


def test_the_project_gets_only_the_libraries(build, tmp_path):
    commands = json.loads((build / "compile_commands.json").read_text())
    assert not [entry["file"] for entry in commands if "-Werror" in entry["command"]]
    (own,) = [entry["command"] for entry in commands if entry["file"].endswith("/train.cc")]
    assert "-Wall" not in own

    folders = {path.name for path in (build / "_deps" / "gradpool-build").iterdir()}
    assert "client" in folders
    assert not folders & {"bench", "examples", "python", "tests"}
    planned = run("ninja", "-C", build, "-t", "commands", "all")
    assert "libgradpool_client.a" in planned
    assert "libgradpool_cli.a" not in planned

    run("cmake", "--install", build, "--prefix", tmp_path / "prefix")
    assert not (tmp_path / "prefix").exists()


def test_the_project_trains_a_model(build):
    if shutil.which("ccache"):
        options = [f"-DCMAKE_CXX_COMPILER_LAUNCHER={HERE / 'ccache-as-checkout.sh'}"]
        if os.environ.get("CI") == "true":
            options.append("-DGRADPOOL_WERROR=ON")  # As `./run build` has it, for the same cache.
        run("cmake", *options, build)
    run("cmake", "--build", build, "--parallel", len(os.sched_getaffinity(0)), timeout=LONG)
    assert run(build / "train") == "2.000 -3.000\n"
