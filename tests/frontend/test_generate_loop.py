"""The loop of `generate()` waits later on a GPU and samples quicker on a CPU, and nothing else shows it."""

import copy
import inspect
import pickle
import sys
import traceback
import types

import pytest
import torch
from support import close, compiled_and_eager, compiled_only

from magi_compiler import disabled, explain, waits
from magi_compiler.integrations.transformers import loop, sampling

transformers = pytest.importorskip("transformers")
if not hasattr(transformers.generation.utils, "StopCheck"):
    pytest.skip("this release runs its own loop", allow_module_level=True)
PROMPT = torch.tensor([[5, 6, 7, 8], [9, 3, 4, 2]])


def make_models(device="cpu"):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=50, initializer_range=0.5, eos_token_id=None, pad_token_id=0, **sizes)
    torch.manual_seed(0)
    return compiled_and_eager(transformers.LlamaForCausalLM(config).eval().to(device))


def generate(model, **options):
    torch.manual_seed(1)
    prompt = PROMPT.to(model.device)
    result = model.generate(prompt, **{"attention_mask": torch.ones_like(prompt), "max_new_tokens": 12, **options})
    return result, torch.rand(2, device=model.device)


def ending_early(eager, **options):
    """Options under which the two texts end at their fourth and seventh new token, or sooner."""
    tokens = generate(eager, **options)[0]
    return {**options, "eos_token_id": [int(tokens[0, 7]), int(tokens[1, 10])]}


@pytest.fixture
def checks(monkeypatch):
    """For each stop check, whether it was made inside a compiled call."""
    made, original = [], transformers.generation.utils.StopCheck.__call__

    def call(*args):
        made.append(any(frame.f_code.co_name == "entry" for frame, _ in traceback.walk_stack(sys._getframe())))
        return original(*args)

    monkeypatch.setattr(transformers.generation.utils.StopCheck, "__call__", call)
    return made


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    monkeypatch.setattr(loop, "_is_asynchronous", lambda _: True)


def compare(models, checks, **options):
    """Check the tokens, random numbers and count of calls against eager's. Returns the compiled model's stop checks."""
    expected = generate(models[1], **options)
    calls, checks[:] = explain(models[0]).compiled_calls, []
    close(generate(models[0], **options), expected)
    assert explain(models[0]).compiled_calls - calls == expected[0].size(1) - PROMPT.size(1)
    assert waits.pending() is None
    return list(checks)


def check_waits(models, checks):
    assert compare(models, checks) == [False]  # at the maximum length
    for options in ({}, {"do_sample": True}):
        made = compare(models, checks, **ending_early(models[1], **options))
        assert 1 < len(made) < 12 and all(made)
    assert compare(models, checks, eos_token_id=49, suppress_tokens=[49]) == [True] * 11 + [False]
    compiled_only(models[0], traces=2)


def test_the_wait_comes_just_before_the_next_launch(checks, cpu_as_gpu):
    models = make_models()
    check_waits(models, checks)
    options = ending_early(models[1])

    caches = [transformers.DynamicCache() for _ in models]
    for model, cache in zip(models, caches, strict=True):
        name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        generate(model, **{name: cache}, **options)
    close(*((cache.layers[0].keys, cache.layers[0].values) for cache in caches))

    seen = [[], []]
    for model, log in zip(models, seen, strict=True):

        def watch(text, scores, log=log):
            log.append(text.tolist())
            return text[:, -1] < 0

        def bias(text, scores, log=log):
            log.append(text.size(1))
            return scores

        generate(model, stopping_criteria=[watch], logits_processor=[bias], **options)
    assert seen[0] == seen[1]

    checks.clear()
    outputs = [generate(model, return_dict_in_generate=True, output_scores=True, **options)[0] for model in models]
    close(*((each.sequences, each.scores) for each in outputs))
    close(*(generate(model, streamer=Streamer(log), **options) for model, log in zip(models, seen, strict=True)))
    assert seen[0] == seen[1] and not any(checks)


class Streamer:
    def __init__(self, log):
        self.log = log

    def put(self, tokens):
        self.log.append(tokens.tolist())

    def end(self):
        self.log.append("end")


def test_no_code_of_the_users_runs_for_a_step_that_eager_does_not_make(checks, cpu_as_gpu, monkeypatch):
    models = make_models()
    options, calls = ending_early(models[1]), []
    steps = generate(models[1], **options)[0].size(1) - PROMPT.size(1)
    with models[0].register_forward_pre_hook(lambda *_: calls.append(1)):
        assert not any(compare(models, checks, **options))
    assert len(calls) == steps

    calls.clear()
    with models[0].model.norm.register_forward_pre_hook(lambda *_: calls.append(1)):  # which is traced
        assert any(compare(models, checks, **options))
    assert len(calls) == steps

    stock = transformers.GenerationMixin._has_unfinished_sequences
    with monkeypatch.context() as patch:
        patch.setattr(transformers.GenerationMixin, stock.__name__, lambda *args, **more: stock(*args, **more))
        assert not any(compare(models, checks, **options))

    def fail(text, scores):
        if text.size(1) == 6:
            raise KeyError("the user's")
        return scores

    with pytest.raises(KeyError, match="the user's"):
        generate(models[0], logits_processor=[fail], eos_token_id=49)
    assert waits.pending() is None

    first = generate(models[1])[0][:, PROMPT.size(1)].tolist()
    fresh = make_models()
    compare(fresh, checks, eos_token_id=first)
    compiled_only(fresh[0], traces=0)  # the prompt's program is in the cache, and no other is looked for
    assert len(explain(fresh[0]).variants) == 1


def test_sampling_on_the_cpu(monkeypatch):
    samples, original = [], sampling._one_sample
    monkeypatch.setattr(sampling, "_one_sample", lambda *args: samples.append(args[1]) or original(*args))
    model, eager = make_models()
    expected = generate(eager, do_sample=True, temperature=3.0)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        close(generate(each, do_sample=True, temperature=3.0), expected)
    with disabled():
        generate(model, do_sample=True)
    assert samples.count(None) == 3 * 12
    with pytest.raises(RuntimeError, match="probability tensor"):
        generate(model, do_sample=True, top_k=0, logits_processor=[lambda text, scores: scores * torch.nan])

    probabilities = (torch.randn(20, 50000) * 3).softmax(-1)
    results = []
    for module in (torch, sampling.QuickTorch()):
        torch.manual_seed(0)
        results.append((module.multinomial(probabilities, num_samples=1), torch.get_rng_state()))
    close(*results)


def test_greedy_search_on_the_cpu(monkeypatch):
    scores = torch.randn(6, 3001).round().clamp(max=2)
    scores[1, [70, 2000]], scores[2, [900, 5]], scores[3] = torch.nan, torch.inf, -torch.inf
    scores[4], scores[4, 17], scores[5, 3], scores[5, 3000] = -0.0, 0.0, torch.inf, torch.nan
    for each in (scores, scores.T, scores.double()):
        assert torch.equal(sampling.QuickTorch().argmax(each, dim=-1), each.argmax(-1))
    assert scores.untyped_storage().resizable()

    calls, original = [], sampling._argmax
    monkeypatch.setattr(sampling, "_argmax", lambda *args: calls.append(1) or original(*args))
    models = make_models()
    close(*map(generate, models))
    assert len(calls) == 12

    patched = types.SimpleNamespace(**{**vars(torch), "argmax": torch.argmin})
    monkeypatch.setattr(transformers.generation.utils, "torch", patched)
    close(*map(generate, models))
    compiled_only(models[0])


def test_other_releases_run_their_own_loop(monkeypatch):
    model = make_models()[0]
    assert loop.is_known(model)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "6.17.0")
    assert not loop.is_known(model) and "generate" not in vars(make_models()[0])


@pytest.mark.gpu
def test_the_wait_on_a_gpu(checks):
    check_waits(make_models("cuda"), checks)
