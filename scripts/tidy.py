"""Runs clang-tidy, with thread-safety analysis, on the files that have changed since they passed.

A file's pass is remembered under a hash of all that could change it: the tool, its settings, the
compiler's flags, and the text of the file and of every header that it includes. Files are checked
in the batches in which they are compiled.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIDY = [
    "clang-tidy-22",
    "--quiet",
    "--header-filter=.*",
    f"--config-file={ROOT / '.clang-tidy'}",
    "--extra-arg=-Wthread-safety",
    "--extra-arg=-Wuninitialized",
    "--extra-arg=-Wno-unknown-warning-option",
    "--extra-arg=-Wno-ignored-optimization-argument",
    "--extra-arg=-Wno-unused-command-line-argument",
]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else ""


def read_includes(build: Path) -> dict[Path, list[Path]]:
    """Maps each source file that was compiled to itself and its headers."""
    includes = {}
    for record in output_of("ninja", "-C", build, "-t", "deps").split("\n\n"):
        paths = [Path(os.path.normpath(build / line.strip())) for line in record.splitlines()[1:]]
        if paths:
            includes[paths[0]] = paths
    return includes


def sources_of(file: Path, build: Path) -> list[Path]:
    """The project's files that are compiled as `file`, which may be a batch or generated code."""
    if not file.is_relative_to(build):
        return [file]
    return [Path(path) for path in re.findall(r'^#include "(/.*)"', file.read_text(), re.MULTILINE)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("paths", type=Path, nargs="*", default=[ROOT])
    arguments = parser.parse_args()
    build: Path = arguments.build.resolve()
    cache: Path = arguments.cache
    cache.mkdir(parents=True, exist_ok=True)

    includes = read_includes(build)
    settings = [*TIDY, output_of(TIDY[0], "--version"), digest(ROOT / ".clang-tidy")]
    commands = {
        Path(entry["file"]).resolve(): entry["command"]
        for entry in json.loads((build / "compile_commands.json").read_text())
    }
    files = [
        file
        for file in commands
        if any(
            source.resolve().is_relative_to(path.resolve())
            for source in sources_of(file, build)
            for path in arguments.paths
        )
    ]

    def passes(file: Path) -> bool:
        flags = commands[file].replace(str(ROOT), "").replace(" -Werror", "")
        # A batch's own text has only the paths of this clone.
        texts = [path for path in includes.get(file, []) if path.parent.name != "Unity"]
        key = "\n".join([*settings, flags, *map(digest, texts)])
        record = cache / hashlib.sha256(key.encode()).hexdigest()
        if record.exists():
            return True
        result = subprocess.run([*TIDY, "-p", build, file], capture_output=True, text=True)
        if result.returncode != 0:
            print(result.stdout + result.stderr, flush=True)
        elif file in includes:
            record.touch()
        return result.returncode == 0

    with ThreadPoolExecutor(arguments.jobs) as pool:
        failures = list(pool.map(passes, files)).count(False)
    print(f"clang-tidy: {len(files)} batches, {failures} with findings")
    return 1 if failures or not files else 0


if __name__ == "__main__":
    sys.exit(main())
