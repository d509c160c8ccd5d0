"""Generate text with transformers' `generate()`. With a static KV cache, prompts of any length share two traces."""

import copy
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from magi_compiler import explain, magi_compile

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)
eager = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
model = magi_compile(copy.deepcopy(eager), dynamic_arg_dims={"input_ids": 1})

options = {
    "cache_implementation": sys.argv[1] if len(sys.argv) > 1 else "static",  # or "dynamic"
    "disable_compile": True,  # or, on a GPU, transformers would put its own torch.compile around the model
    "max_new_tokens": 8,
    "do_sample": False,
}
words = "The best way to start a large model quickly is to keep its compiled code".split()
for length in (5, 2, 9, 3, 12, 7, 4, 14, 6, 10):
    prompt = tokenizer(" ".join(words[:length]), return_tensors="pt")
    tokens = model.generate(**prompt, **options)
    assert torch.equal(tokens, eager.generate(**prompt, **options))
    print(repr(tokenizer.decode(tokens[0])))
print(explain(model))
