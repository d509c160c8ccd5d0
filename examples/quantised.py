"""torchao's int8 weights, multiplied where they lie. Run it twice: the second run compiles nothing."""

import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModel

from magi_compiler import explain, magi_compile

model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
quantize_(model, Int8WeightOnlyConfig())
magi_compile(model)

with torch.no_grad():
    for length in (12, 31):
        tokens = torch.randint(1000, 2000, (1, length))
        found, expected = (run(input_ids=tokens).last_hidden_state for run in (model, model.forward.original))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
print(explain(model))
