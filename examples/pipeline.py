"""A transformers pipeline. One trace serves texts of any length, and one more serves batches."""

from transformers import pipeline

from magi_compiler import explain, magi_compile

classifier = pipeline("sentiment-analysis", model="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
magi_compile(classifier)

reviews = ["I loved it.", "A long story that goes nowhere, and slowly.", "Not bad at all!", "Dull.", "Go and see it."]
result = classifier(reviews[0]) + classifier(reviews[1]) + classifier(reviews[2:], batch_size=3)
for review, answer in zip(reviews, result, strict=True):
    print(f"{answer['label']} {answer['score']:.3f}  {review}")
print(explain(classifier))
