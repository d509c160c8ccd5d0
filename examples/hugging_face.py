"""Compile an unmodified Hugging Face model. Sentences of any length share one trace."""

import torch
from transformers import AutoModel, AutoTokenizer

from magi_compiler import explain, magi_compile

NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = magi_compile(AutoModel.from_pretrained(NAME), dynamic_arg_dims={"input_ids": 1})


@torch.no_grad()
def embed(sentence: str) -> torch.Tensor:
    return model(input_ids=tokenizer(sentence, return_tensors="pt").input_ids).last_hidden_state.mean(1)


question = embed("Why does my model take so long to start?")
for answer in ("It is compiled again at every launch.", "Otters hold hands while they sleep, so as not to drift."):
    print(f"{torch.cosine_similarity(question, embed(answer)).item():5.2f}  {answer}")
print(explain(model))
