"""The shortcuts for transformers' logits processors give the processors' own scores, and are really taken."""

import collections
import pickle
import sys

import pytest
import torch
from support import compiled_and_eager

from magi_compiler.integrations.transformers.logits import with_shortcuts

transformers = pytest.importorskip("transformers")
VOCABULARY = 400


@pytest.fixture
def runs(monkeypatch):
    """How often the processors of each class have run themselves."""
    counts = collections.Counter()

    def each_of(self):
        for each in list.__iter__(self):
            counts[type(each).__name__] += sys._getframe(1).f_globals["__name__"].endswith("logits_process")
            yield each

    monkeypatch.setattr(transformers.LogitsProcessorList, "__iter__", each_of, raising=False)
    return counts


def check(processors, make_scores=lambda: torch.randn(3, VOCABULARY) * 3):
    quick = with_shortcuts(transformers.LogitsProcessorList(processors))
    for length in range(1, 21):
        text, scores = torch.zeros(3, length, dtype=torch.long), make_scores()
        expected = scores.clone()
        for processor in processors:
            expected = processor(text, expected)
        torch.testing.assert_close(quick(text, scores), expected, rtol=0, atol=0, equal_nan=True)
    return quick


def test_each_processor_runs_once_in_each_phase(runs):
    processors = [
        transformers.MinLengthLogitsProcessor(7, [2, 5]),
        transformers.MinNewTokensLengthLogitsProcessor(3, 9, 4),
        transformers.SuppressTokensLogitsProcessor(range(10, 90)),
        transformers.SuppressTokensAtBeginLogitsProcessor([1, 100], 4),
        transformers.TopKLogitsWarper(20),
        transformers.TopPLogitsWarper(0.8, min_tokens_to_keep=2),
    ]
    quick = check(processors)
    assert [runs[type(each).__name__] for each in processors] == [2, 2, 1, 2, 20, 1]
    assert type(pickle.loads(pickle.dumps(quick))) is transformers.LogitsProcessorList


def test_ties_nan_and_odd_tokens():
    sampling = [transformers.TopKLogitsWarper(8), transformers.TopPLogitsWarper(0.6)]
    check(sampling, lambda: (torch.randn(3, VOCABULARY) * 3).round())
    odd = torch.tensor([torch.nan, torch.inf, 0.0])
    check(sampling, lambda: torch.randn(3, VOCABULARY).index_add(1, torch.tensor([7]), odd[torch.randint(3, (3, 1))]))
    check([transformers.SuppressTokensLogitsProcessor(tokens) for tokens in ([-1], [VOCABULARY, 3], [])])
    at_first = transformers.SuppressTokensAtBeginLogitsProcessor([VOCABULARY - 1], 1)
    check([at_first, transformers.SuppressTokensLogitsProcessor([-1])])


def test_a_processor_that_does_something_else_runs_itself(monkeypatch):
    kind, stock = transformers.MinLengthLogitsProcessor, transformers.MinLengthLogitsProcessor.__call__
    monkeypatch.setattr(kind, "__call__", lambda self, text, scores: stock(self, text, scores) + (text.size(1) > 9))
    check([kind(7, 2), transformers.SuppressTokensLogitsProcessor([3])])


def test_sampling_gives_the_tokens_of_eager(runs):
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=VOCABULARY, initializer_range=0.5, **sizes)
    tokens = []
    for model in compiled_and_eager(transformers.GPT2LMHeadModel(config).eval()):
        torch.manual_seed(0)
        options = {"do_sample": True, "top_p": 0.9, "min_new_tokens": 30, "max_new_tokens": 30}
        tokens.append(model.generate(torch.arange(1, 9).view(2, 4), **options))
    assert torch.equal(*tokens)
    assert runs["TopPLogitsWarper"] == 1 + 30
