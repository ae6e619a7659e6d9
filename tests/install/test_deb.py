"""The .deb, on a Debian that has nothing else."""

import contextlib
import re
from pathlib import Path

import pytest

from containers import LONG, debian_base, docker, require_engine
from support import ROOT, run

pytestmark = [pytest.mark.full, pytest.mark.docker]

CONSUMER = Path(__file__).parent / "consumer"
SETTINGS = "/etc/gradpool/gradpool.env"
UNIT = "/usr/lib/systemd/system/gradpool.service"
INSTALL = "apt-get install --yes --no-install-recommends"


@pytest.fixture(scope="module")
def deb():
    require_engine()
    return ROOT / run(ROOT / "run", "package", "deb", timeout=LONG).strip()


@contextlib.contextmanager
def container_of(image):
    # On the host's network apt finds the mirror that the host uses.
    options = ["--network=host", "--env=DEBIAN_FRONTEND=noninteractive"]
    container = docker("run", "--detach", *options, image, "sleep", "infinity")
    try:
        yield container
    finally:
        docker("rm", "--force", container)


@pytest.fixture(scope="module")
def shell(deb):
    """Runs commands on a machine that has the package and only what that depends on."""
    with debian_base([]) as image, container_of(image) as container:

        def shell(command):
            return docker("exec", container, "bash", "-ec", command, timeout=LONG)

        docker("cp", deb, f"{container}:/gradpool.deb")
        docker("cp", CONSUMER, f"{container}:/consumer")
        shell(f"apt-get update; {INSTALL} /gradpool.deb")
        yield shell


def test_it_has_the_public_headers_and_the_protos_and_no_other_source(deb):
    listing = run("dpkg-deb", "--contents", deb)
    public = {
        f"{destination}/{path.relative_to(ROOT / folder)}"
        for folder, pattern, destination in [
            ("include", "*.h", "/usr/include"),
            ("proto", "*.proto", "/usr/share/gradpool/proto"),
        ]
        for path in (ROOT / folder).rglob(pattern)
    }
    assert set(re.findall(r" \.(/.*\.(?:h|cc|proto|py))$", listing, re.MULTILINE)) == public


def test_only_the_libraries_bring_openblas(deb):
    assert "libgrpc" in run("dpkg-deb", "--field", deb, "Depends")
    assert "openblas" not in run("dpkg-deb", "--field", deb, "Depends")
    assert "openblas" in run("dpkg-deb", "--field", deb, "Recommends")


def test_the_daemon_needs_no_recommended_package(shell):
    assert float(shell("gradpool demo").split()[-1]) > 0.95


def test_the_unit_has_its_program_user_and_settings_but_is_not_enabled(shell):
    unit = dict(re.findall(r"^(\w+)=(\S*)", shell(f"cat {UNIT}"), re.MULTILINE))
    assert "gradpool" in shell(f"runuser --user {unit['User']} -- {unit['ExecStart']} --version")
    assert unit["EnvironmentFile"] in shell(
        "dpkg-query --show --showformat='${Conffiles}' gradpool"
    )
    assert not shell("find /etc -name gradpool.service")


@pytest.mark.parametrize(
    "name, path",
    [
        ("bash", "bash-completion/completions/gradpool"),
        ("fish", "fish/vendor_completions.d/gradpool.fish"),
        ("zsh", "zsh/vendor-completions/_gradpool"),
    ],
)
def test_each_shell_has_its_completion(shell, name, path):
    assert shell(f"cat /usr/share/{path}") == shell(f"gradpool completion {name}")


def test_a_project_finds_the_package_and_trains_a_model(shell, deb):
    shell(f"{INSTALL} cmake g++ make")
    configure = "cmake -S /consumer -B /build"
    refusal = " ".join(shell(f"! {configure} 2>&1").split())
    assert 'provided by "absl"' in refusal

    recommended = run("dpkg-deb", "--field", deb, "Recommends").replace(",", "")
    shell(f"{INSTALL} {recommended}")
    # With /bin first, CMake finds the package through the link /lib.
    shell(f"rm -r /build; PATH=/bin:$PATH {configure}; cmake --build /build")
    assert shell("/build/train") == "2.000 -3.000"


def test_removal_keeps_the_settings_and_a_purge_the_checkpoints(shell):
    shell("mkdir /var/lib/gradpool; echo saved >/var/lib/gradpool/file")
    try:
        shell(f"dpkg --remove gradpool; test ! -e /usr/bin/gradpool; test -f {SETTINGS}")
        shell(f"dpkg --purge gradpool; test ! -e {SETTINGS}")
        assert shell("cat /var/lib/gradpool/file") == "saved"
    finally:
        shell("dpkg --install /gradpool.deb")
