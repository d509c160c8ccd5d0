"""Chat with transformers' `generate()`. Prompts of any length share two traces: the prompt, and each later step."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from magi_compiler import explain, magi_compile

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = magi_compile(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32))

result = []
for question in ("Hello!", "What is the capital of France?", "Name an animal that lives both in water and on land."):
    chat = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=12)
    result.append(tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
    print(question, "->", result[-1])
print(explain(model))
