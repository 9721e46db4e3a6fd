import json
from collections import Counter

import numpy as np
import pytest

import unfreeze as uf
from tests.language.decoders import LAYOUTS, ids_of, judged_answer, judged_logits, write_decoder
from tests.support.command_line import call, failure
from tests.support.helpers import normal, write_onnx
from unfreeze.api.graph import data_of
from unfreeze.language.decoder import Decoder
from unfreeze.language.sampling import Sampler
from unfreeze.language.stepping import Context, Stepper


@pytest.fixture
def path(tmp_path):
    return write_decoder(tmp_path / "model", "cache")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_greedy_answers_are_those_of_onnx_runtime(tmp_path, layout):
    path = write_decoder(tmp_path, layout)
    model, want = uf.language.load(path), judged_answer(path, "user a b c <end> assistant", 8)
    assert len(set(want.split())) > 2
    assert model.generate("a b c", 8) == model.generate([{"role": "user", "content": "a b c"}], 8) == want
    assert model.generate("d e", 5, raw=True) == " " + judged_answer(path, "d e", 5)
    assert len(list(model.stream("a b c", 8))) == len(want.split())


@pytest.mark.parametrize("layout", ["cache", "merged", "genai"])
def test_logits_hold_over_long_prompts_and_a_growing_cache(tmp_path, layout, monkeypatch):
    monkeypatch.setattr("unfreeze.language.stepping._CHUNK", 7)
    monkeypatch.setattr("unfreeze.language.stepping._LEAST_ROOM", 2)
    path, ids = write_decoder(tmp_path, layout), np.random.default_rng(0).integers(24, size=50).tolist()
    context = Context(Stepper(Decoder(data_of(uf.load(path)))))
    got = [context.read(ids[:17]), *(context.read([token]) for token in ids[17:])]
    np.testing.assert_allclose(got, judged_logits(path, ids)[16:], atol=1e-4)


@pytest.mark.parametrize("layout", ["cache", "merged", "genai"])
def test_a_step_joins_no_cache_and_a_prompt_gives_one_row_of_logits(tmp_path, layout):
    stepper = Stepper(Decoder(data_of(uf.load(write_decoder(tmp_path, layout)))))
    products = [node for node in stepper.runner("one").program.nodes if node.op is uf.ops.matmul]
    assert sum(node.inputs[1].shape[0] == 2 for node in products) == 4  # the past and the new, of keys and values
    heads = [node for node in stepper.runner("first").program.nodes if node.outputs[0].shape[-1:] == (24,)]
    assert {node.outputs[0].shape for node in heads} == {(1, 1, 24)}


def test_the_cache_is_paired_in_states(path):
    assert uf.load(path).states == {"past_key": "present_key", "past_value": "present_value"}


def test_draws_follow_the_probabilities():
    logits = np.log(np.float32([0.05, 0.5, 0.15, 0.3]))

    def shares(*settings):
        sampler = Sampler(*settings, seed=0)
        counts = Counter(sampler(logits) for _ in range(4000))
        return [counts[token] / 4000 for token in range(4)]

    assert shares(1, None, None) == pytest.approx([0.05, 0.5, 0.15, 0.3], abs=0.03)
    assert shares(0.5, 2, None) == pytest.approx([0, 25 / 34, 0, 9 / 34], abs=0.03)
    assert shares(1, None, 0.9) == pytest.approx([0, 50 / 95, 15 / 95, 30 / 95], abs=0.03)


def test_a_seed_repeats(path):
    model = uf.language.load(path)
    assert (
        model.generate("a", 12, 2, seed=1) == model.generate("a", 12, 2, seed=1) != model.generate("a", 12, 2, seed=2)
    )


def test_the_command_prints_only_the_answer(path, tmp_path):
    want = judged_answer(path, "system d <end> user a <end> assistant", 4)
    assert call("generate", path, "--system", "d", "--prompt", "a", "--max-tokens", 4).stdout == f"{want}\n"
    chat = [{"role": "system", "content": "d"}, {"role": "user", "content": "a"}]
    (tmp_path / "chat.json").write_text(json.dumps(chat))
    assert call("generate", path, "--messages", tmp_path / "chat.json", "--max-tokens", 4).stdout == f"{want}\n"


def test_files_above_the_model_are_found(path):
    (below := path.parent / "onnx").mkdir()
    moved = path.rename(below / path.name)
    assert uf.language.load(moved).generate("a", 3) == judged_answer(moved, "user a <end> assistant", 3)


def test_the_context_bounds_prompts_and_answers(tmp_path):
    path = write_decoder(tmp_path, "cache", context=8)
    assert "9 tokens, and the model's context holds 8" in failure("generate", path, "--prompt", "a b c d e f")
    with pytest.warns(UserWarning, match="context of 8"):
        assert len(ids_of(uf.language.load(path).generate("a b c"))) == 2


def test_a_template_runs_in_a_sandbox(tmp_path):
    path = write_decoder(tmp_path, "cache", template="{{ messages.__class__.__mro__ }}")
    assert "unsafe" in failure("generate", path, "--prompt", "a")


def test_a_missing_tokenizer_is_named(path):
    (path.parent / "tokenizer.json").unlink()
    assert "--tokenizer" in failure("generate", path, "--prompt", "a")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("(float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }", "not token ids"),
        (
            "(int64[n, t] ids) => (float[n, t, 8] logits) { e = Gather(w, ids) m = ReduceMean(e) logits = Add(e, m) }",
            "as in an encoder",
        ),
    ],
)
def test_other_models_are_refused(path, text, cause):
    write_onnx(path, f"net {text}", w=normal(24, 8))
    assert cause in failure("generate", path, "--prompt", "a")
