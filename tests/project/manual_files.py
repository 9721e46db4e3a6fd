"""Small stand-ins for the models and data that the manual's examples name, and for the Hugging Face Hub."""

import csv
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from tests import ROOT
from tests.finetune.test_tasks import scenes, segmenter
from tests.finetune.tuning_cases import blobs, mlp, write_table
from tests.formats.keras import plain_files, recorded
from tests.language.decoders import write_decoder
from tests.support.helpers import normal, write_onnx
from tests.support.quantized_models import float_network
from tests.support.small_models import residual_network

MESSAGES = ROOT / "examples" / "shop_messages.tsv"


def hub():
    """Holds an encoder with MiniLM's names and size of vocabulary, and a tokenizer for the example's messages."""
    Path("examples").mkdir()
    shutil.copy(MESSAGES, "examples")
    Path("hub/onnx").mkdir(parents=True)
    text = """
    encoder (int64[batch_size, length] input_ids, int64[batch_size, length] attention_mask,
             int64[batch_size, length] token_type_ids) => (float[batch_size, length, 4] last_hidden_state)
    {
        ["/embeddings/Gather"] words = Gather(word_table, input_ids)
        ["/embeddings/Gather_1"] types = Gather(type_table, token_type_ids)
        embedded = Add(words, types)
        ["/encoder/MatMul"] last_hidden_state = MatMul(embedded, matrix)
    }"""
    write_onnx("hub/onnx/model.onnx", text, word_table=normal(30522, 4), type_table=normal(2, 4), matrix=normal(4, 4))
    with MESSAGES.open(encoding="utf-8") as file:
        words = sorted({word for row in csv.DictReader(file, delimiter="\t") for word in row["text"].split()})
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["[UNK]", *words])}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save("hub/tokenizer.json")

    shutil.copy("hub/onnx/model.onnx", "reranker.onnx")
    shutil.copy("hub/tokenizer.json", ".")

    def download(repo_id, filename, revision):
        assert (repo_id, revision) == ("Xenova/all-MiniLM-L6-v2", None)
        return f"hub/{filename}"

    return SimpleNamespace(hf_hub_download=download)


def data_of_tasks():
    rows = [
        f"where is my {thing},{thing} is late,{n % 2},delivery;{thing}"
        for n, thing in enumerate(["order", "parcel"] * 2)
    ]
    for name in ("faq.csv", "judged.csv", "tagged.csv"):
        Path(name).write_text("\n".join(["query,passage,relevant,topics", *rows]))
    Path("orders.conll").write_text("my O\norder B-GOOD\n\nto O\nOslo B-TOWN\n")
    np.savetxt("plants.csv", np.c_[blobs(count=30)[0], blobs(count=30, raw=False)[0][:, :2]], "%g", ",")
    scenes(Path("shapes"))
    segmenter("deeplab.onnx")


def flowers_and_photos():
    mlp("mlp.onnx")
    features, classes = blobs(count=30)
    species = np.array(["iris", "lily", "rose"])[classes]
    write_table(Path("flowers.csv"), features, species, ("height", "width", "petals", "species"))

    residual_network("resnet.onnx")
    random = np.random.default_rng(0)
    for name, brightness in [("day", 255), ("night", 60)]:
        Path("photos", name).mkdir(parents=True)
        for number in range(3):
            Image.fromarray(random.integers(0, brightness, (8, 8, 3), np.uint8)).save(f"photos/{name}/{number}.png")


def keras_models():
    Path("model.h5").write_bytes(recorded.members(2)["adam.h5"])
    plain_files.custom("custom.h5")
    labels, random = np.arange(40) % 4, np.random.default_rng(0)
    np.savez("shapes.npz", x=random.normal(size=(4, 4, 4, 2)).astype("float32")[labels], label=labels)


def float_model_and_examples():
    float_network(Path("float.onnx"))
    np.savez("unlabelled.npz", x=normal(400, 3, 8, 8))
    np.savez("labelled.npz", x=normal(20, 3, 8, 8), y=np.arange(20) % 5)


def decoder_and_chats():
    write_decoder(Path("smollm2"), "cache")
    chat = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c"}]
    Path("chats.jsonl").write_text(json.dumps({"messages": chat}))
