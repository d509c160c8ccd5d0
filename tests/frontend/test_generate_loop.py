"""The loop of `generate()` waits later on a GPU and is our own on a CPU, and nothing else shows it."""

import copy
import inspect
import pickle
import sys
import traceback
import types

import pytest
import torch
from support import close, compiled_and_eager, compiled_only
from torch.utils._python_dispatch import TorchDispatchMode

from magi_compiler import MagiWarning, disabled, explain, waits
from magi_compiler.frontend.entries import QuickLoop
from magi_compiler.integrations.transformers import cpu_loop, loop, sampling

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

    scores = torch.randn(20, 50000) * 3
    results = []
    for choose in (lambda scores: scores.softmax(-1).multinomial(1)[:, 0], sampling.sampled):
        torch.manual_seed(0)
        results.append((torch.as_tensor(choose(scores)), torch.get_rng_state()))
    close(*results)


def test_greedy_search_on_the_cpu(monkeypatch):
    scores = torch.randn(6, 3001).round().clamp(max=2)
    scores[1, [70, 2000]], scores[2, [900, 5]], scores[3] = torch.nan, torch.inf, -torch.inf
    scores[4], scores[4, 17], scores[5, 3], scores[5, 3000] = -0.0, 0.0, torch.inf, torch.nan
    for each in (scores, scores.T, scores.double()):
        assert sampling.argmax(each).tolist() == each.argmax(-1).tolist()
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


@pytest.fixture
def own_loops(monkeypatch):
    """An entry for each `generate()` that has run our loop for the CPU."""
    runs, original = [], cpu_loop.sample
    monkeypatch.setattr(cpu_loop, "sample", lambda *args, **more: runs.append(1) or original(*args, **more))
    return runs


def described(value):
    if isinstance(value, transformers.Cache):
        return value.get_seq_length()
    if isinstance(value, torch.Tensor):
        return value.tolist(), value.dtype, value.stride()
    return {name: described(each) for name, each in value.items()} if isinstance(value, dict) else value


def everything_seen(model, prompt=PROMPT, **options):
    """The arguments of each call of the model, what the streamer got, the result and the next random numbers."""
    log = []
    torch.manual_seed(1)
    with model.register_forward_pre_hook(lambda _, args, kwargs: log.append(described(kwargs)), with_kwargs=True):
        result = model.generate(prompt, streamer=Streamer(log), **{"max_new_tokens": 9, **options})
    if not isinstance(result, torch.Tensor):
        result = {name: described(each) if "cache" in name or "past" in name else each for name, each in result.items()}
    return log, result, torch.rand(2)


def check_loop(models, **options):
    (log, *ours), (expected_log, *expected) = (everything_seen(model, **options) for model in models)
    for step, expected_step in zip(log, expected_log, strict=True):
        if isinstance(step, dict) and "attention_mask" not in expected_step and "attention_mask" in step:
            mask, length = step.pop("attention_mask")[0], max(step["position_ids"][0][0]) + 1
            assert mask == [[1] * length] * len(mask)
        assert step == expected_step
    close(ours, expected)


def test_the_loop_for_the_cpu_calls_the_model_as_eager_does(own_loops):
    models = make_models()
    early = ending_early(models[1])
    padded = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])

    def watch(text, scores):
        return text[:, -1] == text[0, -2]

    def overwrite(text, scores):
        return scores.copy_(scores.roll(1, 1)) if text.size(1) % 2 else scores

    kept = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    cases = [
        {},
        early,
        {**early, "attention_mask": padded, "pad_token_id": 7},
        {**early, "min_new_tokens": 6, "suppress_tokens": [3, 11], **kept},
        {**early, "min_new_tokens": 6, "do_sample": True, "top_p": 0.9, "logits_processor": [overwrite]},
        {"stopping_criteria": [watch], "logits_processor": [overwrite], **kept},
        {"max_new_tokens": 1, "return_dict_in_generate": True},
        {"position_ids": torch.arange(4)[None] + 3, "attention_mask": padded},
    ]
    for options in cases:
        check_loop(models, **options)
    assert len(own_loops) == len(cases)
    compiled_only(models[0])


def test_the_loop_for_the_cpu_runs_what_a_model_has_customised(own_loops):
    gpt2 = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=1)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1, "decoder_start_token_id": 0}

    class Shifted(transformers.GPT2LMHeadModel):
        def prepare_inputs_for_generation(self, text, attention_mask=None, **given):
            step = super().prepare_inputs_for_generation(text, attention_mask=attention_mask, **given)
            return {**step, "input_ids": (step["input_ids"] + text.size(1)) % 50}

    padded = {"attention_mask": torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]])}
    cases = [
        (Shifted(gpt2), padded),
        (transformers.GPT2LMHeadModel(gpt2), {**padded, "token_type_ids": PROMPT % 2}),
        (
            transformers.GPT2LMHeadModel(gpt2),
            {"attention_mask": padded["attention_mask"].int(), "prompt": PROMPT.int()},
        ),
        (transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=50, **sizes)), padded),
    ]
    for model, options in cases:
        # Only the loop is under test, and it takes an uncompiled model as well.
        quick = copy.deepcopy(model.eval())
        quick.generate = QuickLoop(quick, "generate")
        check_loop((quick, model), do_sample=True, return_dict_in_generate=True, **options)
    check_loop((quick, model), use_cache=False)
    with torch.device("cpu"):  # a torch function mode, which may change any op
        check_loop((quick, model))
    assert len(own_loops) == len(cases)


def test_texts_that_are_packed_together_stay_apart():
    models, positions = make_models(), torch.tensor([[0, 1, 0, 1]] * 2)
    options = {"use_cache": False, "max_new_tokens": 1, "return_dict_in_generate": True, "output_scores": True}
    close(*(generate(model, position_ids=positions, **options)[0].scores for model in models))
    compiled_only(models[0])


def test_the_loop_for_the_cpu_leaves_modes_and_errors_to_transformers():
    model, eager = make_models()
    with pytest.raises(TypeError):
        generate(model, pad_token_id=None, stopping_criteria=[transformers.EosTokenCriteria(3)])

    class Worst(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            return (torch.argmin if op is torch.ops.aten.argmax.default else op)(*args, **kwargs or {})

    with Worst(), pytest.warns(MagiWarning, match="dispatch mode"):
        close(generate(model), generate(eager))


def test_embeddings_in_place_of_a_prompt_take_one_trace_for_the_later_steps():
    models = make_models()
    check_loop(models, prompt=None, inputs_embeds=torch.randn(2, 5, 16))
    compiled_only(models[0], traces=2)


@pytest.mark.slow
def test_a_cropped_cache_shares_programs_with_a_whole_one():
    models = make_models()
    caches = [transformers.DynamicCache() for _ in models]
    name = "cache" if "cache" in inspect.signature(models[1].forward).parameters else "past_key_values"
    for length, dropped in ((4, 1), (3, 1), (1, 0), (1, 0)):  # as when an assistant's tokens are rejected
        with torch.no_grad():
            steps = zip(models, caches, strict=True)
            close(*(model(PROMPT[:, :length], **{name: cache}).logits for model, cache in steps))
        for cache in caches if dropped else ():
            cache.crop(-dropped)
    compiled_only(models[0], traces=3)


def test_other_releases_run_their_own_loop(monkeypatch):
    model = make_models()[0]
    assert loop.is_known(model)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "6.17.0")
    assert not loop.is_known(model) and "generate" not in vars(make_models()[0])


@pytest.mark.gpu
def test_the_wait_on_a_gpu(checks):
    check_waits(make_models("cuda"), checks)
