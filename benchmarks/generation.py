"""Steps a second under a plain generate(), beside the machine's limit and the peers.

    python benchmarks/generation.py [NAME ...] [--folder KEPT] [--openvino] [--llama-cpp CHECKOUT] [--json FILE]

Each call generates 64 tokens. The first is left out, because its step reads the prompt. The limit is one read of the
weights, keys and values of the middle step, or the weights' multiply-adds in float32 if those take longer. The systems
and the limit take turns, and each figure is a median. Tokens are checked against eager's, which is timed only once.
"""

import argparse
import copy
import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import limits
import llama_cpp
import torch
import transformers
from common import cache_variables, describe, finish
from decoding import NEW_TOKENS, Decoding, GreedyLoop, cache_tensors
from reference import TokenReference
from torch import Tensor
from turns import PAUSE_SECONDS

from magi_compiler import explain
from magi_compiler.demo import workloads
from magi_compiler.demo.run import timed

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS, LIMIT = "magi_compile", "limit"
Timer = Callable[[], float]  # gives the seconds of a step


def after_prompt(model: Any, batch: int = 1, tokens: int = 32, **options: Any) -> Decoding:
    torch.manual_seed(0)
    prompt = torch.randint(3, 32000, (batch, tokens))
    return Decoding(model, {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}, {}, options=options)


def pretrained(name: str, *sizes: int, **options: Any) -> Decoding:
    return after_prompt(workloads.pretrained(name).model, *sizes, **options)


def with_int8_weights() -> Decoding:
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    workload = pretrained(SMOL)
    quantize_(workload.model, Int8WeightOnlyConfig(set_inductor_config=False))
    return workload


def whisper() -> Decoding:
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").eval()
    torch.manual_seed(0)
    options = {"language": "en", "return_timestamps": False}
    return Decoding(model, {"input_features": torch.randn(1, 80, 3000)}, {}, options=options)


def sliding_windows() -> Decoding:
    """A Gemma 3 with random weights. Five of each six layers see 256 tokens, which is half of the prompt."""
    sizes = {"hidden_size": 640, "intermediate_size": 2048, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = transformers.Gemma3TextConfig(vocab_size=32000, num_hidden_layers=12, sliding_window=256, **sizes)
    torch.manual_seed(0)
    return after_prompt(transformers.Gemma3ForCausalLM(config).eval(), 1, 512)


class Row(NamedTuple):
    build: Callable[[], Decoding]
    gguf: str = ""  # the kind of weights that llama.cpp is given, if it has this row
    openvino: str = ""  # the precision of OpenVINO, likewise


ROWS = {
    "decode": Row(lambda: pretrained(SMOL), "f32", "f32"),
    "decode-top-p": Row(lambda: pretrained(SMOL, do_sample=True, top_p=0.9)),
    "decode-bfloat16": Row(lambda: pretrained(SMOL).to("cpu", torch.bfloat16), "bf16", "bf16"),
    "decode-int8": Row(with_int8_weights, "q8_0"),
    "decode-long": Row(lambda: pretrained(SMOL, 1, 2048), "f32", "f32"),
    "decode-batch": Row(lambda: pretrained(SMOL, 8, 256), "f32", "f32"),
}
OTHER_MODELS = {
    "gpt2": Row(lambda: pretrained("openai-community/gpt2")),
    "t5": Row(lambda: pretrained("google-t5/t5-small")),
    "whisper": Row(whisper),
    "sliding": Row(sliding_windows),
}


def run_eagerly(workload: Decoding) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """Eager's tokens, the weights that its middle step reads whole, and the keys and values that this step reads."""
    ran: dict[torch.nn.Module, None] = {}
    cached, hooks = [], []

    def after_step(model: Any, _: Any, output: Any) -> None:
        if hooks and not cached:
            cache = next(each for each in output.values() if isinstance(each, transformers.Cache))
            halves = [each for each in vars(cache).values() if isinstance(each, transformers.Cache)] or [cache]
            cached.extend(tensor for half in halves for tensor in cache_tensors(half))
            for hook in hooks:
                hook.remove()
        elif len(workload.clocks[-1]) == NEW_TOKENS // 2:
            layers = (each for each in model.modules() if not isinstance(each, torch.nn.Embedding))
            hooks.extend(each.register_forward_pre_hook(lambda layer, _: ran.setdefault(layer)) for each in layers)

    with workload.model.register_forward_hook(after_step):
        tokens = workload.run()
    weights = [weight for layer in ran for weight in layer.parameters(recurse=False)]
    return tokens, [part for weight in weights for part in _plain_parts(weight)], cached


def _plain_parts(weight: Any) -> list[Tensor]:
    is_wrapper = hasattr(weight, "__tensor_flatten__")
    return [getattr(weight, name) for name in weight.__tensor_flatten__()[0]] if is_wrapper else [weight]


def limit_of(weights: list[Tensor], cached: list[Tensor]) -> tuple[Timer, str]:
    """The timer of whichever limit is the tighter, and its name."""
    read, _ = limits.one_read([*weights, *cached])
    multiply_add, flops = limits.multiply_adds()
    share = 2 * len(cached[0]) * sum(each.numel() for each in weights) / flops
    timers = {
        "one read": lambda: statistics.median(timed(read)[1] for _ in range(15)),
        "multiply-adds": lambda: share * statistics.median(timed(multiply_add)[1] for _ in range(5)),
    }
    name = max(timers, key=lambda each: timers[each]())
    return timers[name], name


def checked_timer(workload: Decoding, model: Any, check: Callable[[Tensor], Any]) -> Timer:
    def seconds_per_step() -> float:
        check(workload.run(model))
        return workload.clocks[-1].seconds_per_token()

    seconds_per_step()
    return seconds_per_step


def openvino_timer(row: Row, workload: Decoding, reference: TokenReference, folder: Path) -> Timer:
    """OpenVINO keeps the KV cache as its state, in a minimal greedy loop. It rounds the float32 model itself."""
    import runtimes

    original = workload if row.openvino == "f32" else copy.deepcopy(workload).to("cpu")
    place = folder / f"openvino-{row.openvino}-batch-{len(workload.inputs['input_ids'])}"
    session = runtimes.openvino_session(runtimes.converted(original, place, "openvino-ir"), row.openvino)
    return checked_timer(workload, GreedyLoop(session, workload.model), reference.check)


def llama_cpp_timer(row: Row, workload: Decoding, checkout: Path, folder: Path) -> Timer:
    file = llama_cpp.converted(checkout, SMOL, row.gguf, folder)
    return llama_cpp.LlamaCpp(checkout, file, *workload.inputs["input_ids"].shape, NEW_TOKENS).seconds_per_step


@torch.no_grad()
def measure(row: Row, given: argparse.Namespace) -> dict[str, dict[str, float]]:
    workload = row.build()
    tokens, weights, cached = run_eagerly(workload)
    samples = {"eager": [workload.clocks[-1].seconds_per_token()]}
    reference = TokenReference(workload, tokens)
    peers: dict[str, Callable[[], Timer]] = {}
    if given.llama_cpp and row.gguf:
        peers["llama.cpp"] = functools.partial(llama_cpp_timer, row, workload, given.llama_cpp, given.folder)
    if given.openvino and row.openvino:
        peers["OpenVINO"] = functools.partial(openvino_timer, row, workload, reference, given.folder)
    timers = {}
    for name, make in peers.items():
        try:
            timers[name] = make()
        except Exception as error:
            print(f"{name} is left out. {describe(error)}", file=sys.stderr)
    timers[OURS] = checked_timer(workload, workload.magi_compile(), reference.check)
    timers[LIMIT], kind = limit_of(weights, cached)
    for _ in range(given.turns):
        for name, timer in timers.items():
            time.sleep(PAUSE_SECONDS)
            samples.setdefault(name, []).append(timer())
    assert not explain(workload.model).eager_calls
    seconds = {name: statistics.median(times) for name, times in samples.items()}
    return {
        f"{name}: {kind}" if name == LIMIT else name: {"steps_per_s": 1 / each, "share_of_limit": seconds[LIMIT] / each}
        for name, each in seconds.items()
    }


def main() -> None:
    known = ROWS | OTHER_MODELS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)} (default: those of smol)")
    parser.add_argument("--folder", type=Path, help="where to keep compiled and converted models for later runs")
    parser.add_argument("--openvino", action="store_true", help="time OpenVINO too")
    parser.add_argument("--llama-cpp", type=Path, metavar="CHECKOUT", help=f"time its {llama_cpp.TOOL} too")
    parser.add_argument("--turns", type=int, default=3, help="how often each system is timed (default: 3)")
    parser.add_argument("--json", type=Path, help="where to write the results")
    given = parser.parse_args()
    if unknown := set(given.names) - set(known):
        parser.error(f"there is no workload {min(unknown)}")
    if given.llama_cpp and not (given.llama_cpp / llama_cpp.TOOL).exists():
        parser.error(f"{given.llama_cpp} has no {llama_cpp.TOOL}. Build that target with CMake")
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as temporary:
        given.folder = given.folder or Path(temporary)
        given.folder.mkdir(parents=True, exist_ok=True)
        os.environ.update(cache_variables(given.folder))
        finish({name: measure(known[name], given) for name in given.names or ROWS}, given.json)


if __name__ == "__main__":
    main()
