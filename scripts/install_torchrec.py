"""Installs TorchRec and FBGEMM into a folder of their own, and prints its path.

They are kept apart since they pin what others use, and each release needs its own PyTorch.
"""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

THEIR_IMPORTS = """cloudpickle importlib-metadata iopath mypy-extensions orjson portalocker
    pyre-extensions pyvers tensordict typing-inspect zipp"""

release = f"1.{int(importlib.metadata.version('torch').split('.')[1]) - 5}"
folder = Path(__file__).resolve().parents[1] / "build" / f"torchrec-{release}"
if not folder.exists():
    wanted = [f"torchrec=={release}.*", f"fbgemm-gpu-cpu=={release}.*", *THEIR_IMPORTS.split()]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", f"--target={folder}", "--no-deps"]
    subprocess.run([*pip, *wanted], stdout=sys.stderr, check=True)
print(folder)
