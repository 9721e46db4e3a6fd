import json

import numpy as np
import onnx
import pytest
import safetensors.numpy
from scipy.special import log_softmax

import unfreeze as uf
from tests.language.decoders import LAYOUTS, ids_of, judged_answer, judged_logits, write_decoder
from tests.support.command_line import call, call_json, failure
from tests.support.helpers import normal
from tests.support.quantized_models import IMAGES, float_network, judged, quantized
from unfreeze.api.graph import data_of
from unfreeze.language.decoder import Decoder
from unfreeze.language.objective import Objective

FACTS = {"a b": "c d", "e": "f", "g h i": "j k l", "m": "n o"}
FAST = "--epochs", 40, "--lr", 0.02


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def chats(tmp_path):
    rows = ([{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in FACTS.items())
    return write_lines(tmp_path / "chats.jsonl", ({"messages": row} for row in rows))


def knows_facts(path):
    return all(judged_answer(path, f"user {q} <end> assistant", 5) == a for q, a in FACTS.items())


def interface(path):
    graph = onnx.load(path).graph
    return [item.name for item in (*graph.input, *graph.output)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_chats_are_learnt(tmp_path, chats, layout):
    path, out = write_decoder(tmp_path / "model", layout), tmp_path / "tuned" / "model.onnx"
    done = call_json("finetune", path, "--data", chats, *FAST, "--out", out)
    losses = []
    for question, answer in FACTS.items():
        ids, count = ids_of(f"user {question} <end> assistant {answer} <end>"), len(answer.split()) + 1
        losses += [
            -log_softmax(row)[token]
            for row, token in zip(judged_logits(path, ids)[-count - 1 : -1], ids[-count:], strict=True)
        ]
    assert done["before"]["perplexity"] == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)
    assert knows_facts(out)
    assert interface(out) == interface(path)
    assert uf.language.load(out).generate("a b") == "c d"


@pytest.mark.parametrize("layout", ["cache", "genai"])
def test_four_bit_weights_stay_untouched(tmp_path, chats, layout):
    small = quantized(write_decoder(tmp_path, layout), "blocks")
    options = "--lora", 4, "--keep-quantized", "--adapter", tmp_path / "a.safetensors"
    call("finetune", small, "--data", chats, *FAST, *options, "--out", out := tmp_path / "tuned.onnx")
    before, after = (onnx.load(path).graph for path in (small, out))
    packed = [[item.raw_data for item in side.initializer if item.name.endswith("_Q4")] for side in (before, after)]
    assert sorted(packed[0]) == sorted(packed[1]) != []
    assert sum(node.op_type == "MatMulNBits" for node in after.node) == len(packed[0])
    assert knows_facts(out)
    assert call("generate", small, "--adapter", tmp_path / "a.safetensors", "--prompt", "e").stdout == "f\n"


def test_prompts_and_completions_train_all_weights_if_asked(tmp_path):
    path, out = write_decoder(tmp_path, "cache"), tmp_path / "tuned.onnx"
    (tmp_path / "d.csv").write_text("Prompt,Completion\n" + "".join(f"{q},{a}\n" for q, a in FACTS.items()))
    call("finetune", path, "--data", tmp_path / "d.csv", "--train", "*", "--epochs", 30, "--lr", 0.005, "--out", out)
    assert knows_facts(out)


def test_plain_text_is_learnt(tmp_path):
    path, out = write_decoder(tmp_path, "cache", template=None, context=12), tmp_path / "tuned.onnx"
    (tmp_path / "d.txt").write_text("a b c d e\n" * 30)
    call("finetune", path, "--data", tmp_path / "d.txt", "--epochs", 25, "--lr", 0.02, "--out", out)
    assert judged_answer(out, "c d", 6) == "e a b c d e"


@pytest.mark.parametrize("trains_head", [False, True])
def test_gradients_in_chunks_are_those_of_the_whole(tmp_path, monkeypatch, trains_head):
    monkeypatch.setattr("unfreeze.language.objective._ROWS_AT_ONCE", 4)
    graph, random = uf.load(write_decoder(tmp_path, "no cache")), np.random.default_rng(0)
    weights = graph.unfreeze("wk", *["head"] * trains_head)
    ids, wanted = random.integers(24, size=(3, 7)), random.random((3, 7)) < 0.6
    objective = Objective(Decoder(data_of(graph)))
    names = [f"model/{item.name}" for item in weights]
    got = objective.graph.gradients(objective.feeds(list(zip(ids, wanted, strict=True))), objective.loss, names)
    loss = uf.ops.cross_entropy(graph["logits"][:, :-1], ids[:, 1:], np.float32(wanted[:, 1:]), reduction="sum")
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.tile(np.arange(7), (3, 1))}
    want = graph.gradients(feeds, loss / float(wanted[:, 1:].sum()), weights)
    for name, item in zip(names, weights, strict=True):
        np.testing.assert_allclose(got[name], want[item.name], atol=1e-5)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [{"role": "user"}]}, 'message 1 needs a text under "content"'),
        ({"messages": [{"role": "user", "content": "a"}]}, "the chat has no answer"),
        ({"messages": 3}, "expected a list of messages"),
        ({"other": "a"}, "expected 'messages'"),
    ],
)
def test_a_malformed_chat_is_refused_with_its_line(tmp_path, chats, row, cause):
    chats.write_text(chats.read_text() + json.dumps(row))
    path = write_decoder(tmp_path, "cache")
    assert f"line 5: {cause}" in failure("finetune", path, "--data", chats, "--out", tmp_path / "o.onnx")


def test_a_format_that_cannot_hold_a_decoder_is_refused_before_training(tmp_path, chats):
    path = write_decoder(tmp_path, "cache")
    message = failure("finetune", path, "--data", chats, "--out", tmp_path / "o.tflite", status=2)
    assert "ends in .onnx or .ufz" in message
    assert "Before training" not in message


def test_chats_need_a_decoder(tmp_path, chats):
    path = float_network(tmp_path / "m.onnx")
    assert "no text decoder" in failure("finetune", path, "--data", chats, "--out", tmp_path / "o.onnx")


def with_random_adapters(path, *patterns):
    graph = uf.load(path)
    for seed, item in enumerate(uf.tuning.add_lora(graph, *patterns, rank=2, alpha=3)):
        item.value = normal(*item.shape, seed=seed) / 4
    return graph


@pytest.mark.parametrize("name", ["adapter.safetensors", "folder"])
def test_adapters_go_by_their_layers(tmp_path, name):
    path, ids = write_decoder(tmp_path / "float", "cache"), ids_of("a b c d")
    graph = with_random_adapters(path, "*q_proj", "*v_proj")
    uf.tuning.save_adapter(graph, tmp_path / name)
    stored = safetensors.numpy.load_file(next(tmp_path.rglob("*.safetensors")))
    first, second = (stored[f"base_model.model.model.layers.0.self_attn.v_proj.lora_{key}.weight"] for key in "AB")
    assert (first.shape, second.shape) == ((2, 64), (32, 2))
    graph.save(tmp_path / "want.onnx")

    def logits_with_adapter(base):
        uf.tuning.load_adapter(other := uf.load(base), tmp_path / name)
        other.save(tmp_path / "got.onnx")
        return judged_logits(tmp_path / "got.onnx", ids)

    want = judged_logits(tmp_path / "want.onnx", ids)
    np.testing.assert_allclose(logits_with_adapter(path), want, atol=1e-5)
    small = quantized(path, "blocks")
    assert np.abs(logits_with_adapter(small) - want).mean() < 0.4 * np.abs(judged_logits(small, ids) - want).mean()
    merged = uf.load(write_decoder(tmp_path / "genai", "genai"))
    uf.tuning.load_adapter(merged, tmp_path / name)
    uf.tuning.merge_lora(merged)
    uf.tuning.merge_lora(graph)
    np.testing.assert_allclose(merged["wqkv"].value, np.hstack([graph[f"w{n}"].value for n in "qkv"]), atol=1e-6)


@pytest.mark.parametrize("form", ["qdq", "dynamic", "blocks"])
def test_each_quantised_form_takes_adapters(tmp_path, form):
    small = quantized(float_network(tmp_path / "float.onnx"), form)
    graph = with_random_adapters(small, "head*")
    graph.save(out := tmp_path / "out.onnx")
    got = judged(out, IMAGES)
    assert np.abs(got - graph.run(IMAGES)["y"]).mean() < 0.1 * np.abs(got - judged(small, IMAGES)).mean()


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.k_proj.lora_{key}.weight": normal(*shape)
        for layer in (0, 7)
        for key, shape in (("A", (2, 64)), ("B", (64, 2)))
    }
    safetensors.numpy.save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 4}')
    graph = uf.load(write_decoder(tmp_path, "cache"))
    with pytest.raises(uf.GraphError, match=r"\(64, 64\) in the adapter and \(64, 32\) in .* no layer 'model.layers.7"):
        uf.tuning.load_adapter(graph, tmp_path)
    assert not graph.parameters
