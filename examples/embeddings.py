"""Semantic search with sentence-transformers. Batches of any size and length share one trace."""

from sentence_transformers import SentenceTransformer

from magi_compiler import explain, magi_compile

model = magi_compile(SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2"))

questions = ["Why does my model take so long to start?", "How do otters sleep?"]
answers = ["They hold hands, so as not to drift apart.", "It is compiled again at every launch.", "Paris is in France."]
result = model.similarity(model.encode(questions), model.encode(answers))
for question, scores in zip(questions, result, strict=True):
    print(question, "->", answers[scores.argmax()])
print(explain(model))
