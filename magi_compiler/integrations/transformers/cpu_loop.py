"""The loop of `generate()` for greedy search and sampling on a CPU, with eager's tokens and random numbers.

Each step's weights push Python and ATen out of the CPU's caches, so each of the two dozen small ops in transformers'
loop takes tens of microseconds. This loop does that bookkeeping in NumPy, and only where it can change something.
Whatever a user or a model has customised is still called at every step, with the same arguments.
"""

from typing import Any

import numpy
import torch
from torch import Tensor
from torch.overrides import has_torch_function

from magi_compiler._torch.state import interceptor
from magi_compiler.integrations.transformers import kv_cache, logits, sampling, stock
from magi_compiler.integrations.transformers.generation import PREPARE_STEP, cache_name
from magi_compiler.integrations.transformers.sampling import Array

_UPDATE_STEP = "_update_model_kwargs_for_generation"


def takes(model: Any, is_unchanged: stock.IsUnchanged, input_ids: Tensor, arguments: dict[str, Any]) -> bool:
    """Whether our `sample` can replace transformers' `_sample` for these arguments, with no change in behaviour."""
    config, cache = arguments["generation_config"], arguments.get(cache_name(arguments))
    has_extras = config.output_attentions or config.output_hidden_states or config.compile_config is not None
    is_patched = stock.home().torch is not torch or not stock.is_stock(stock.home().StopCheck.__call__)
    is_on_cpu = _is_plain_matrix(input_ids) and model.device.type == "cpu"
    is_watched = has_torch_function((input_ids,)) or interceptor() is not None  # by something that NumPy would bypass
    lacks_padding = config._pad_token_tensor is None and _pads(arguments["stopping_criteria"])  # which is an error
    return (
        is_on_cpu
        and not (has_extras or is_patched or is_watched or lacks_padding or arguments.get("synced_gpus"))
        and kv_cache.is_cache(cache)
        and bool(arguments.get("use_cache"))
        and is_unchanged("_has_unfinished_sequences")
    )


def sample(
    model: Any,
    is_unchanged: stock.IsUnchanged,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    """Generate tokens by greedy search or sampling, with the arguments and result of `GenerationMixin._sample`."""
    config = generation_config
    endings = _Endings(stopping_criteria, config._pad_token_tensor, len(input_ids))
    all_scores: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_logits else None
    outputs = model._prefill(input_ids, config, model_kwargs, is_first_iteration=not config.is_assistant)
    steps = _Steps(model, is_unchanged, model_kwargs)
    while True:
        steps.note(outputs)
        scores = outputs.logits[:, -1].to("cpu", torch.float32, copy=True)
        all_logits = None if all_logits is None else (*all_logits, scores)
        scores = logits.processed(logits_processor, input_ids, scores, may_overwrite=all_logits is None)
        all_scores = None if all_scores is None else (*all_scores, scores)
        tokens = endings.padded(sampling.sampled(scores) if config.do_sample else sampling.argmax(scores))
        input_ids = _appended(input_ids, tokens[:, None])
        endings.note(input_ids, all_scores)
        if streamer is not None:
            streamer.put(torch.from_numpy(tokens))
        if not endings.is_unfinished.any():
            break
        del outputs  # so that the prompt's logits are freed
        outputs = model.__call__(**steps.arguments(input_ids), return_dict=True)
    if streamer is not None:
        streamer.end()
    sequences = input_ids.clone()  # since NumPy's memory cannot be resized
    if not config.return_dict_in_generate:
        return sequences
    home = stock.home()
    kind = home.GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else home.GenerateDecoderOnlyOutput
    cache = {steps.cache_name: steps.state.get(steps.cache_name)}
    return kind(sequences=sequences, scores=all_scores, logits=all_logits, **cache)


def _appended(rows: Tensor, column: Array) -> Tensor:
    return torch.from_numpy(numpy.ascontiguousarray(numpy.concatenate((numpy.from_dlpack(rows), column), axis=1)))


def _pads(criteria: Any) -> bool:
    return any(hasattr(each, "eos_token_id") for each in criteria)


class _Endings:
    """Tracks which sequences are unfinished. Transformers' own criteria are skipped when they cannot be met."""

    def __init__(self, criteria: Any, padding: Tensor, count: int) -> None:
        self.is_unfinished = numpy.ones(count, bool)
        self._criteria, self._padding = criteria, padding
        self._pads = _pads(criteria)

    def padded(self, tokens: Array) -> Array:
        if not self._pads or self.is_unfinished.all():
            return tokens
        return numpy.where(self.is_unfinished, tokens, self._padding.item())

    def note(self, text: Tensor, scores: Any) -> None:
        is_plain = stock.is_plain(self._criteria, "StoppingCriteriaList")
        if not is_plain or any(self._may_end(each, text) for each in self._criteria):
            is_unfinished = torch.from_numpy(self.is_unfinished).long() & ~self._criteria(text, scores)
            self.is_unfinished = is_unfinished.numpy() != 0

    def _may_end(self, criterion: Any, text: Tensor) -> bool:
        if stock.is_plain(criterion, "MaxLengthCriteria"):  # which also warns at the model's longest position
            return bool(text.size(1) >= min(criterion.max_length, criterion.max_position_embeddings or numpy.inf))
        if stock.is_plain(criterion, "EosTokenCriteria") and criterion.eos_token_id.dim() == 1:
            latest = text.numpy()[self.is_unfinished, -1]
            return not set(criterion.eos_token_id.tolist()).isdisjoint(latest.tolist())
        return True


class _Steps:
    """Makes the arguments of each call of the model after the prompt's.

    The model's own methods make the first. If they are the stock ones, each later call differs from it only in the
    token, the position, the length of the mask and the cache.
    """

    def __init__(self, model: Any, is_unchanged: stock.IsUnchanged, state: dict[str, Any]) -> None:
        self.state, self.cache_name = state, cache_name(state)
        self._model, self._is_encoder_decoder = model, model.config.is_encoder_decoder
        self._prefix = "decoder_" if self._is_encoder_decoder else ""
        self._first: dict[str, Any] | None = None
        growing = (state.get(self._prefix + name) for name in ("position_ids", "attention_mask"))
        self._is_regular = (
            is_unchanged(PREPARE_STEP)
            and is_unchanged(_UPDATE_STEP)
            and not (model.is_remote_code() or state[self.cache_name].is_compileable)
            and not any(name.endswith("token_type_ids") for name in state)
            and all(each is None or _is_plain_matrix(each) for each in growing)
        )

    def note(self, outputs: Any) -> None:
        if self._first is None:
            update = getattr(self._model, _UPDATE_STEP)
            self.state = update(outputs, self.state, is_encoder_decoder=self._is_encoder_decoder)
        elif self.cache_name in outputs:
            self.state[self.cache_name] = outputs.get(self.cache_name)

    def arguments(self, text: Tensor) -> dict[str, Any]:
        state = self.state
        if self._first is None:
            length = 1 if state["use_cache"] else None  # which a model's own update may have turned off
            step: dict[str, Any] = getattr(self._model, PREPARE_STEP)(text, next_sequence_length=length, **state)
            self._first = step if self._is_regular else None
            return step
        cache = state[self.cache_name]
        step = {**self._first, self.cache_name: cache}
        step[self._prefix + "input_ids"] = torch.from_numpy(text.numpy()[:, -1:].copy())
        if (positions := state.get(name := self._prefix + "position_ids")) is not None:
            following = positions.numpy()[:, -1:] + 1
            state[name], step[name] = torch.from_numpy(following), torch.from_numpy(following.copy())
        if (mask := state.get(name := self._prefix + "attention_mask")) is not None:
            state[name] = step[name] = _appended(mask, numpy.ones((mask.size(0), 1), bool))
        elif name in step:  # as `with_dropped_mask` gave it
            step[name] = torch.from_numpy(numpy.ones((len(text), cache.get_seq_length() + 1), numpy.int64))
        return step


def _is_plain_matrix(value: Any) -> bool:
    return type(value) is Tensor and value.is_cpu and value.dim() == 2 and value.dtype in (torch.int64, torch.int32)
