"""Finds the whole licence text of each library that the package carries or has compiled in."""

import importlib.metadata
import json
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path


def _of_conda(file: Path) -> tuple[str, list[Path]] | None:
    prefix = next((folder for folder in file.parents if (folder / "conda-meta").is_dir()), None)
    if prefix is None:
        return None
    for record in prefix.glob("conda-meta/*.json"):
        package = json.loads(record.read_text())
        if str(file.relative_to(prefix)) in package["files"]:
            texts = Path(package["extracted_package_dir"], "info/licenses").rglob("*")
            # GCC's runtime installs only its exception to the GPL.
            installed = [prefix / name for name in package["files"] if "share/licenses/" in name]
            if any(text.name == "RUNTIME.LIBRARY.EXCEPTION" for text in installed):
                installed.append(Path("/usr/share/common-licenses/GPL-3"))
            return package["name"], [text for text in [*texts, *installed] if text.is_file()]
    return None


def _of_debian(file: Path) -> tuple[str, list[Path]] | None:
    """A copyright file only names the licences that many packages have."""
    if shutil.which("dpkg-query") is None:
        return None
    query = ["dpkg-query", "--search", f"*/{file.parent.name}/{file.name}"]
    package = subprocess.run(query, capture_output=True, text=True).stdout.partition(":")[0]
    own = Path("/usr/share/doc", package, "copyright")
    if not package or not own.exists():
        return None
    named = re.findall(r"/usr/share/common-licenses/[\w.+-]*\w", own.read_text())
    return package, [own, *filter(Path.exists, map(Path, named))]


def _write_nanobinds(folder: Path) -> None:
    nanobind = importlib.metadata.distribution("nanobind")
    for file in nanobind.files or ():
        if file.name == "LICENSE":
            _write(folder / "nanobind/LICENSE", file.read_text())
        elif file.name == "robin_map.h":  # Its licence is its first comment.
            _write(folder / "robin-map/LICENSE", file.read_text().partition("*/")[0])


def _write(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def copy_licences(files: Iterable[Path], folder: Path) -> None:
    """Gives `folder` one of its own for each package that has any of these libraries or headers."""
    shutil.rmtree(folder, ignore_errors=True)
    _write_nanobinds(folder)
    # Abseil alone has dozens of libraries, which differ only after an underscore.
    for file in {file.name.partition("_")[0]: file.resolve() for file in files}.values():
        package, texts = _of_conda(file) or _of_debian(file) or ("", [])
        if not texts:
            print(f"No licence text was found for {file}, so do not pass this package on.")
        for text in texts:
            (folder / package).mkdir(exist_ok=True)
            shutil.copyfile(text, folder / package / text.name)
