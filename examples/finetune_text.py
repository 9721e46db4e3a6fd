"""Fine-tunes all-MiniLM-L6-v2, from its ONNX file alone, to sort messages to a shop by topic.

The messages in shop_messages.tsv were written for this example by a language model, and are model-labelled.
"""

import csv
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import unfreeze as uf

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
OUTPUT = Path("build/shop_topics.onnx")

with Path(__file__).with_name("shop_messages.tsv").open(encoding="utf-8", newline="") as file:
    rows = list(csv.DictReader(file, delimiter="\t"))
topics = sorted({row["topic"] for row in rows})
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on
    tokenizer = tokenizer.compile()


def encode(rows):
    encoded = [tokenizer.encode(row["text"]) for row in rows]  # padded to 128 tokens, far more than are needed
    ids, mask = np.array([item.ids for item in encoded]), np.array([item.attention_mask for item in encoded])
    ids, mask = ids[:, mask.any(axis=0)].astype(np.int64), mask[:, mask.any(axis=0)]
    labels = np.array([topics.index(row["topic"]) for row in rows])
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids), "labels": labels}


training, held_out = encode([row for number, row in enumerate(rows) if number % 3]), encode(rows[::3])

graph = uf.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
graph.unfreeze("encoder.*")

# A new head: the mean over the real tokens, and then one linear layer.
mask = uf.ops.cast(graph["attention_mask"], "float32")[..., None]
sentence = uf.ops.sum(graph["last_hidden_state"] * mask, axis=1) / uf.ops.sum(mask, axis=1)
head = graph.parameter("head", 0.05 * np.random.default_rng(0).standard_normal((384, len(topics)), np.float32))
logits = (sentence @ head).rename("logits")
loss = uf.losses.cross_entropy(logits, graph.placeholder("labels", "int64", ("batch_size",)))


def accuracy():
    return np.mean(graph.run(held_out, [logits])["logits"].argmax(axis=1) == held_out["labels"])


print(f"{len(training['labels'])} messages to train on and {len(held_out['labels'])} held out; topics: {topics}")
print(f"held-out accuracy before, with a random head: {accuracy():.0%}")
start = time.perf_counter()
uf.Trainer(loss, uf.optim.AdamW(lr=1e-4)).fit(training, epochs=6, batch_size=16, progress=True)
print(f"held-out accuracy after {time.perf_counter() - start:.0f} s of training: {accuracy():.0%}")

OUTPUT.parent.mkdir(exist_ok=True)
graph.save(OUTPUT, outputs=[logits])
print(f"saved {OUTPUT}")
