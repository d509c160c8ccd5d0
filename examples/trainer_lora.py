"""Train a LoRA adapter with transformers' `Trainer`, then resume from a checkpoint in a new model."""

import tempfile

from peft import LoraConfig, get_peft_model, load_peft_weights
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

from magi_compiler import explain, magi_compile

NAME = "sentence-transformers/all-MiniLM-L6-v2"
REVIEWS = {
    "I loved it.": 1,
    "A long story that goes nowhere, and slowly.": 0,
    "Not bad at all!": 1,
    "Dull.": 0,
    "Go and see it, and take your friends with you.": 1,
    "I left before the end.": 0,
    "The best film of the year.": 1,
    "What a waste of an evening.": 0,
}
tokenizer = AutoTokenizer.from_pretrained(NAME)
dataset = [{**tokenizer(text), "label": label} for text, label in REVIEWS.items()]


def train(folder: str, checkpoint: str | None = None) -> None:
    set_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)
    model = magi_compile(get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=4, lora_dropout=0.1)))
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=3, num_train_epochs=2, learning_rate=1e-3, save_strategy="epoch"
    )
    Trainer(model, arguments, train_dataset=dataset, processing_class=tokenizer).train(checkpoint)
    print(explain(model))


with tempfile.TemporaryDirectory() as folder:
    train(f"{folder}/first")
    train(f"{folder}/resumed", checkpoint=f"{folder}/first/checkpoint-3")
    result = [load_peft_weights(f"{folder}/{run}/checkpoint-6") for run in ("first", "resumed")]
