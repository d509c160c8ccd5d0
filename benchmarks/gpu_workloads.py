"""The workloads of gpu.py: randomly initialised models in bfloat16, each with inputs of two shapes."""

import functools
from collections.abc import Callable
from typing import Any

import systems
import torch
from torch import Tensor

from magi_compiler.demo import dit
from magi_compiler.demo.workloads import Workload

Inputs = dict[str, Tensor]
TORCH_MODES = {"compile": "default", "compile-graphs": "reduce-overhead", "compile-autotune": "max-autotune"}
OUR_SETTINGS: dict[str, dict[str, Any]] = {
    "magi": {},
    "magi-graphs": {"cudagraph_mode": "AUTO"},
    "magi-offload": {"offload_config": {"model_cpu_offload": True}},
}
_LOGITS_KEPT = 1024  # of each step's, for the comparison with eager


class Case:
    """A model on the GPU. `shapes` has its usual inputs, and then inputs of other sizes."""

    model: Any
    shapes: list[Inputs]

    def use(self, system: str) -> None:
        """Hand the model to that system."""
        if system in TORCH_MODES:
            self.use_torch(TORCH_MODES[system])
        elif system in OUR_SETTINGS:
            self.use_ours(functools.partial(_patched, OUR_SETTINGS[system]))

    def use_torch(self, mode: str) -> None:
        self.compiled_part().compile(mode=mode)

    def use_ours(self, patch: Callable[[Any], None]) -> None:
        from magi_compiler import magi_compile

        magi_compile(self.compiled_part(), config_patch=patch)

    def compiled_part(self) -> Any:
        return self.model

    def run(self, inputs: Inputs) -> Any:
        """The call that is timed."""
        raise NotImplementedError

    def results(self, inputs: Inputs) -> list[Tensor]:
        """Make such a call, and return what is to be compared with eager."""
        return [self.run(inputs)]


def _patched(settings: dict[str, Any], config: Any) -> None:
    for name, value in settings.items():
        setattr(config, name, value)


class Diffusion(Case):
    """One step of a diffusion transformer of 1.2 billion parameters. Attention is an opaque op for each compiler."""

    def __init__(self, tokens: int, is_tiny: bool) -> None:
        model, tokens = (dit.DiT(2, 32, 2), 8) if is_tiny else (dit.DiT(28, 1536, 12), tokens)
        self.model = self.called = model.eval().bfloat16()
        examples = (model.example(1, each) for each in (tokens, tokens * 3 // 4))
        self.shapes = [{name: tensor.bfloat16() for name, tensor in each.items()} for each in examples]
        self._workload = Workload(self.model, self.shapes[0], {"x": 1})

    def use_torch(self, mode: str) -> None:
        self.called = systems.torch_compile(self._workload, mode=mode)

    def use_ours(self, patch: Callable[[Any], None]) -> None:
        self._workload.magi_compile(config_patch=patch)

    @torch.no_grad()
    def run(self, inputs: Inputs) -> Tensor:
        return self.called(**inputs)


def llama(is_tiny: bool) -> Any:
    """It has the sizes of Llama 3.2 1B, and no token that ends a text."""
    import transformers

    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    sizes = dict(zip(names, (1, 32, 64, 2, 1) if is_tiny else (16, 2048, 8192, 32, 8), strict=True))
    tokens = {"vocab_size": 64 if is_tiny else 128256, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.LlamaConfig(tie_word_embeddings=True, max_position_embeddings=8192, **sizes, **tokens)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


class Generation(Case):
    """A plain `generate()`. Torch's CUDA graphs need a static cache, and are given one."""

    def __init__(self, batch: int, prompt: int, is_tiny: bool) -> None:
        self.model, prompt = llama(is_tiny).eval(), 8 if is_tiny else prompt
        batch = min(batch, 2) if is_tiny else batch
        prompts = (torch.randint(1, self.model.config.vocab_size, (batch, each)) for each in (prompt, prompt * 3 // 4))
        self.shapes = [{"input_ids": each, "attention_mask": torch.ones_like(each)} for each in prompts]
        self._options: dict[str, Any] = {"max_new_tokens": 4 if is_tiny else 64, "do_sample": False}

    def use_torch(self, mode: str) -> None:
        import transformers

        if mode == "default":  # `generate()` calls the model itself, not a wrapper around it
            self.model.forward = torch.compile(self.model.forward)
        else:  # transformers then compiles the steps that follow the prompt
            self._options.update(cache_implementation="static", compile_config=transformers.CompileConfig(mode=mode))

    def run(self, inputs: Inputs, **more: Any) -> Tensor:
        return self.model.generate(**inputs, **self._options, **more)

    def results(self, inputs: Inputs) -> list[Tensor]:
        """Each step's logits. The tokens are dictated, since one that rounds the other way changes all that follows."""
        logits = []

        def dictate(tokens: Tensor, scores: Tensor) -> Tensor:
            logits.append(scores[:, :_LOGITS_KEPT].clone())
            chosen = torch.zeros_like(scores)
            chosen[:, len(logits) % scores.shape[1]] = 1
            return chosen

        self.run(inputs, logits_processor=[dictate])
        return logits


class FineTuning(Case):
    """A step of AdamW on four padded texts. The learning rate is 0, so that any step can be compared with eager's."""

    def __init__(self, is_tiny: bool) -> None:
        self.model, tokens = llama(is_tiny).train(), 8 if is_tiny else 2048
        self.model.config.use_cache = False
        self.shapes = [self._batch(each) for each in (tokens, tokens * 3 // 4)]
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.0, fused=True)

    def _batch(self, tokens: int) -> Inputs:
        is_text = torch.arange(tokens) < torch.linspace(tokens, tokens // 2, 4)[:, None]
        ids = torch.randint(1, self.model.config.vocab_size, (4, tokens)) * is_text
        return {"input_ids": ids, "attention_mask": is_text.long(), "labels": ids.where(is_text, -100)}

    def run(self, inputs: Inputs) -> Tensor:
        self._optimizer.zero_grad()
        loss = self.model(**inputs).loss
        loss.backward()
        self._optimizer.step()
        return loss.detach()

    def results(self, inputs: Inputs) -> list[Tensor]:
        loss, layers = self.run(inputs), self.model.model.layers
        return [loss, layers[0].self_attn.v_proj.weight.grad, layers[-1].mlp.down_proj.weight.grad]


class VideoDecoding(Case):
    """Wan 2.1's autoencoder gives 17 frames of 480 x 832, and 9 of 720 x 1280. It calls its decoder once a latent."""

    def __init__(self, is_tiny: bool) -> None:
        import diffusers

        small = {"base_dim": 4, "dim_mult": [1], "num_res_blocks": 0, "temperal_downsample": []}
        self.model = diffusers.AutoencoderKLWan(**small if is_tiny else {}).eval().bfloat16()
        sizes = [(2, 2, 4), (1, 3, 5)] if is_tiny else [(5, 60, 104), (3, 90, 160)]
        self.shapes = [{"z": torch.randn(1, 16, *each, dtype=torch.bfloat16)} for each in sizes]

    def compiled_part(self) -> Any:
        return self.model.decoder

    def use_torch(self, mode: str) -> None:
        """Torch's CUDA graphs overwrite the cache that the decoder carries from one latent to the next, and raise."""
        super().use_torch("max-autotune-no-cudagraphs" if mode == "max-autotune" else mode)

    @torch.no_grad()
    def run(self, inputs: Inputs) -> Tensor:
        return self.model.decode(**inputs).sample


WORKLOADS: dict[str, Callable[[bool], Case]] = {
    "dit-4k": functools.partial(Diffusion, 4096),
    "decode-1": functools.partial(Generation, 1, 128),
    "fine-tune": FineTuning,
    "decode-32": functools.partial(Generation, 32, 1024),
    "dit-32k": functools.partial(Diffusion, 32768),
    "video-vae": VideoDecoding,  # the longest to compile
}

# About how much of the GPU's memory a process holds while it compiles, for running several at once.
GIGABYTES = {"dit-4k": 4, "decode-1": 4, "fine-tune": 36, "decode-32": 6, "dit-32k": 5, "video-vae": 7}


def applies(system: str, name: str) -> bool:
    """Our CUDA graphs are for inference, torch's cannot run the video decoder, and one workload shows offload."""
    fits = {"magi-graphs": name != "fine-tune", "compile-graphs": name != "video-vae", "magi-offload": name == "dit-4k"}
    return fits.get(system, True)
