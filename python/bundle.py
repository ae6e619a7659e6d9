"""Copies the extension module and the program into the package, with private copies of the shared
libraries that they need.

TensorFlow, PyTorch and grpcio bring other versions of gRPC, protobuf and Abseil. If two versions
in one process have a symbol in common, one may be handed the other's, and crash: through a
library loaded with RTLD_GLOBAL, or through a "unique" symbol, which is process-wide however its
library was loaded. Debian's static libraries cannot go into a module. So the copies get new file
names, and every symbol that they define gets a prefix.
"""

import argparse
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from licences import copy_licences

PREFIX = "gradpool_"
# Every Linux has these, and a process must have only one of each.
SYSTEM = re.compile(r"(ld-.*|lib(c|dl|gcc_s|m|mvec|pthread|resolv|rt|z))\.so")
GCC = "libgcc_s.so.1"
# The versions of symbols in the C++ runtime, and in GCC's.
CXX_VERSIONS = re.compile(rb"(?<=\0)(GLIBCXX|CXXABI)(?=_[0-9A-Z.]*[0-9]\0)")
GCC_VERSIONS = re.compile(rb"(?<=\0)GCC(?=_[0-9.]+\0)")


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def libraries_of(binaries: Iterable[Path]) -> dict[str, Path]:
    """All that they load, directly or not, by the name under which each is asked for."""
    found = re.findall(r"^\s*(\S+) => (/.*) \(0x", output_of("ldd", *binaries), re.MULTILINE)
    return {name: Path(path) for name, path in found}


def symbols_of(libraries: Iterable[Path]) -> set[str]:
    """The functions and data that they define. Type A is a version's name, and neither."""
    listing = output_of("nm", "--dynamic", "--defined-only", *libraries)
    return set(re.findall(r"^[0-9a-f]+ [^A] ([^@\s]+)", listing, re.MULTILINE))


def is_private(name: str, path: Path) -> bool:
    """A C++ runtime that is not the system's is newer than other systems have."""
    if name.startswith("libstdc++"):
        return path.parts[1] not in ("lib", "lib64", "usr")
    return not SYSTEM.match(name)


def needs_new_gcc(library: Path) -> bool:
    """Whether it calls arithmetic that GCC 8, of the oldest systems, lacks. Highway does.

    It can then have a copy of GCC's runtime, unless it unwinds: a process must have one unwinder.
    """
    calls = output_of("nm", "--dynamic", "--undefined-only", library)
    return "_Unwind_" not in calls and any(int(v) > 8 for v in re.findall(r"@GCC_(\d+)", calls))


def rename_versions(binary: Path, versions: re.Pattern[bytes]) -> None:
    """Or auditwheel would take them for demands on the system. The names keep their lengths."""
    binary.write_bytes(versions.sub(lambda found: found[0].lower(), binary.read_bytes()))


def private_name(library: str) -> str:
    return f"lib{PREFIX}{library.removeprefix('lib')}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patchelf", required=True)
    parser.add_argument("--module", type=Path, required=True)
    parser.add_argument("--program", type=Path, required=True)
    parser.add_argument(
        "--header", type=Path, action="append", help="of a library that is only compiled in"
    )
    parser.add_argument("package", type=Path)
    arguments = parser.parse_args()
    package: Path = arguments.package

    libraries = libraries_of([arguments.module, arguments.program])
    private = {name: path for name, path in libraries.items() if is_private(name, path)}
    system = [path for name, path in libraries.items() if name not in private]
    symbols = symbols_of(private.values()) - symbols_of(system) if private else set()
    renames = [word for name in private for word in ("--replace-needed", name, private_name(name))]
    has_own_runtime = any(name.startswith("libstdc++") for name in private)
    on_own_gcc = set(filter(needs_new_gcc, private.values())) if has_own_runtime else set()
    if on_own_gcc:
        private[GCC] = libraries[GCC]
        on_own_gcc.add(libraries[GCC])

    with tempfile.TemporaryDirectory(dir=package.parent) as scratch:

        def rename_symbols(binary: Path, names: set[str]) -> None:
            listing = Path(scratch, "symbols")
            listing.write_text("".join(f"{name} {PREFIX}{name}\n" for name in sorted(names)))
            output_of(arguments.patchelf, "--rename-dynamic-symbols", listing, binary)

        def install(source: Path, target: Path, search: str, *edits: str) -> None:
            copy = Path(scratch, "copy")
            shutil.copyfile(source, copy)
            copy.chmod(0o755)
            if has_own_runtime:
                rename_versions(copy, CXX_VERSIONS)
            if source in on_own_gcc:
                rename_versions(copy, GCC_VERSIONS)
                rename_symbols(copy, symbols_of([libraries[GCC]]))
                edits += ("--replace-needed", GCC, private_name(GCC))
            rename_symbols(copy, symbols)
            output_of(arguments.patchelf, *renames, *edits, copy)
            # Unlike a RUNPATH, an RPATH leaves the interpreter's own in force, by which a conda
            # environment supplies its newer C++ runtime.
            output_of(arguments.patchelf, "--force-rpath", "--set-rpath", search, copy)
            target.parent.mkdir(parents=True, exist_ok=True)
            copy.replace(target)  # A process that has the old file open keeps it.

        for name, path in private.items():
            target = package / "lib" / private_name(name)
            install(path, target, "$ORIGIN", "--set-soname", target.name)
        copy_licences([*private.values(), *arguments.header], package / "licences")
        install(arguments.module, package / arguments.module.name, "$ORIGIN/lib")
        install(arguments.program, package / "bin" / "gradpool", "$ORIGIN/../lib")


if __name__ == "__main__":
    main()
