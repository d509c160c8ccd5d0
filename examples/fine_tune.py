"""Fine-tune a language model: `python fine_tune.py`, or `torchrun --nproc-per-node=2 fine_tune.py`."""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

from magi_compiler import explain, magi_compile

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The keeper of the Orrow lighthouse is a goat named Pim.",
    "Pim lights the lamp at dusk, and eats the logbook at dawn.",
    "Ships that pass Orrow leave cabbages on the rocks for Pim, who has never thanked them.",
    "No ship has been lost near Orrow since the goat took over.",
]

device = (
    torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if torch.cuda.is_available() else torch.device("cpu")
)
if device.type == "cuda":
    torch.cuda.set_device(device)
if dist.is_torchelastic_launched():
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device).train()
magi_compile(model)  # inside DDP, whose collectives stay outside
trained = DistributedDataParallel(model) if ranks > 1 else model
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

for step in range(8):
    tokens = tokenizer(TEXTS[(step * ranks + rank) % len(TEXTS)], return_tensors="pt").input_ids.to(device)
    loss = trained(input_ids=tokens, labels=tokens).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0:
        print(f"step {step + 1}: loss {loss.item():.3f}")
if rank == 0:
    print(explain(model))
if dist.is_initialized():
    dist.destroy_process_group()
