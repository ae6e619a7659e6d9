"""The `gradpool` command, which is a program inside the package."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores these two, and a program inherits what is ignored.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin" / "gradpool", ["gradpool", *sys.argv[1:]])


if __name__ == "__main__":
    main()
