"""PEFT adapters on a model that is already compiled: added, swapped, merged and removed."""

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoModel

from magi_compiler import explain, magi_compile

torch.manual_seed(0)
model = magi_compile(AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"))
tokens = torch.randint(1000, 2000, (1, 12))


@torch.no_grad()
def check(event: str, module: torch.nn.Module) -> None:
    before = explain(model)
    found = module.eval()(input_ids=tokens).last_hidden_state
    torch.testing.assert_close(found, model.forward.original(input_ids=tokens).last_hidden_state, rtol=1e-3, atol=1e-3)
    after = explain(model)
    print(f"{event}: {after.traces - before.traces} traces, {after.piece_compiles - before.piece_compiles} compiles")


def adapter() -> LoraConfig:
    return LoraConfig(r=4, target_modules=["query", "value"], init_lora_weights=False)


check("base", model)
adapted = get_peft_model(model, adapter())
check("added", adapted)
set_peft_model_state_dict(
    adapted, {name: -weight for name, weight in get_peft_model_state_dict(adapted).items() if "lora_B" in name}
)
check("weights swapped", adapted)
adapted.add_adapter("second", adapter())
adapted.set_adapter("second")
check("adapter swapped", adapted)
adapted.merge_adapter()
check("merged", adapted)
adapted.unmerge_adapter()
check("unmerged", adapted)
check("removed", adapted.unload())
print(explain(model))
