"""llama.cpp as a peer in decoding, from a checkout in which the user has built `llama-batched-bench`.

That tool feeds the model random tokens and chooses none, so it does less than a step of `generate()`, and its results
cannot be checked. It keeps its KV cache in float16, which is its default.
"""

import json
import subprocess
import sys
from pathlib import Path

import torch

TOOL = Path("build", "bin", "llama-batched-bench")


def converted(checkout: Path, model: str, kind: str, folder: Path) -> Path:
    """The model as a GGUF file with weights of this kind, such as "q8_0". It is made if it is not in `folder`."""
    from huggingface_hub import hf_hub_download

    file = folder / f"{model.replace('/', '--')}-{kind}.gguf"
    if not file.exists():
        source, partial = Path(hf_hub_download(model, "config.json")).parent, file.with_suffix(".partial")
        _run(sys.executable, checkout / "convert_hf_to_gguf.py", source, "--outtype", kind, "--outfile", partial)
        partial.rename(file)
    return file


class LlamaCpp:
    """Times the steps that follow a prompt. It tries both kinds of attention once, and then keeps to the faster."""

    def __init__(self, checkout: Path, file: Path, batch: int, prompt: int, steps: int) -> None:
        sizes = ["-npl", batch, "-npp", prompt, "-ntg", steps, "-c", batch * (prompt + steps)]
        self.command = [checkout / TOOL, "-m", file, "-t", torch.get_num_threads(), *sizes, "--output-format", "jsonl"]
        self.flash_attention = ["on", "off"]

    def seconds_per_step(self) -> float:
        seconds = {choice: self._time(choice) for choice in self.flash_attention}
        self.flash_attention = [min(seconds, key=seconds.get)]
        return min(seconds.values())

    def _time(self, flash_attention: str) -> float:
        lines = _run(*self.command, "-fa", flash_attention).splitlines()
        found = json.loads(next(line for line in lines if line.startswith("{")))
        return found["t_tg"] / found["tg"]


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr[-250:]}")
    return done.stdout
