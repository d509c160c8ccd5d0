"""Store what this release's users may have, for later releases to open: python tests/store_release.py"""

import os
import pickle
import tempfile
import zipfile
from pathlib import Path

import torch
from released_models import make, make_others, make_with_parts, make_with_stand_ins

from magi_compiler import __version__
from magi_compiler.cli import main


def store(folder):
    modules, with_parts = make(), make_with_parts()
    modules["instance"](torch.ones(3, 4))
    with_parts(torch.ones(3, 4)), with_parts.encode(torch.ones(3, 4))
    folder.mkdir()  # those of an earlier release must never change
    pickled = {"modules": modules, "others": make_others(), "parts": with_parts, "stand_ins": make_with_stand_ins()}
    for name, value in pickled.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value, protocol=4))
    if main(["cache", "export", str(folder / "cache.bundle")]):
        raise SystemExit(1)
    with zipfile.ZipFile(folder / "cache.bundle") as bundle:
        (folder / "index.json").write_bytes(bundle.read("index.json") + b"\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(MAGI_COMPILE_CACHE_ROOT_DIR=cache, MAGI_COMPILE_BACKEND="eager")
        store(Path(__file__).parent / "released" / __version__)
