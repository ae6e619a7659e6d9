import re
import subprocess

import pytest

from containers import DEPLOY, PROGRAMS
from support import attempt, run

INSTALLED = "/usr/local/bin/gradpool"
GRADPOOL = PROGRAMS / "gradpool"
UNIT = (DEPLOY / "systemd" / "gradpool.service").read_text()
SETTINGS = (DEPLOY / "systemd" / "gradpool.env").read_text()


@pytest.fixture
def analyze(tmp_path):
    def complaints(text, *command):
        unit = tmp_path / "gradpool.service"
        unit.write_text(text.replace(INSTALLED, f'"{GRADPOOL}"'))
        result = attempt("systemd-analyze", *command, unit)
        # An unknown setting is only a warning, and the machine's other units may have their own.
        warnings = [line for line in result.stderr.splitlines() if unit.name in line]
        return warnings or (result.returncode and result.stdout + result.stderr)

    return complaints


def test_systemd_accepts_the_unit(analyze):
    assert not analyze(UNIT, "verify")
    assert analyze(UNIT.replace("ProtectHome", "ProtectHouse"), "verify")


def test_systemd_finds_the_unit_little_exposed(analyze):
    security = ["security", "--offline=true", "--threshold=20"]  # Of 100.
    assert not analyze(UNIT, *security)
    assert analyze(UNIT.replace("CapabilityBoundingSet=", ""), *security)


def test_each_variable_of_the_environment_file_is_a_flag():
    flags = re.findall(r"--([a-z-]+)", run(GRADPOOL, "serve", "--help"))
    variables = re.findall(r"^#?GRADPOOL_(\w+)=", SETTINGS, re.MULTILINE)
    assert variables
    assert {variable.lower().replace("_", "-") for variable in variables} <= set(flags)


def test_the_units_command_saves_when_it_is_stopped(tmp_path):
    command = re.search(r"^ExecStart=(.*)", UNIT, re.MULTILINE)[1].split()
    assert command[0] == INSTALLED
    here = SETTINGS.replace("/var/lib/gradpool", str(tmp_path)).replace(":7411", ":0")
    environment = dict(re.findall(r"^(\w+)=(.*)", here, re.MULTILINE))
    options = {"env": environment, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([GRADPOOL, *command[1:]], **options) as daemon:
        try:
            assert daemon.stdout.readline().startswith("listening on 127.0.0.1:")
        finally:
            daemon.terminate()
    assert daemon.returncode == 0
    run(GRADPOOL, "inspect", tmp_path)
