"""PEFT opens our adapters, and we open PEFT's. `make frameworks` runs this, as it needs PyTorch."""

import numpy as np
import peft
import pytest
import torch
import transformers

import unfreeze as uf

IDS = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])


class Logits(torch.nn.Module):
    def __init__(self, whole):
        super().__init__()
        self.model, self.lm_head = whole.model, whole.lm_head

    def forward(self, ids):
        return self.lm_head(self.model(ids, torch.ones_like(ids), use_cache=False).last_hidden_state)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=12, attn_implementation="eager", **sizes)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.fixture
def graph(tmp_path):
    torch.onnx.export(Logits(llama()), (torch.tensor(IDS),), tmp_path / "m.onnx", input_names=["ids"], dynamo=False)
    return uf.load(tmp_path / "m.onnx")


def assert_agree(graph, module):
    with torch.no_grad():
        want, plain = (model(input_ids=torch.tensor(IDS)).logits.numpy() for model in (module, llama()))
    assert np.abs(want - plain).max() > 0.01
    np.testing.assert_allclose(*graph.run({"ids": IDS}).values(), want, atol=1e-5)


def test_peft_opens_ours(graph, tmp_path):
    new = uf.tuning.add_lora(graph, "*q_proj", "*down_proj", rank=2, alpha=5) + uf.tuning.add_lora(
        graph, "*v_proj", rank=3
    )
    for seed, item in enumerate(new):
        item.value = np.random.default_rng(seed).normal(size=item.shape) / 5
    uf.tuning.save_adapter(graph, tmp_path / "adapter")
    assert_agree(graph, peft.PeftModel.from_pretrained(llama(), tmp_path / "adapter"))


@pytest.mark.parametrize(
    "options", [{}, {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 1}}]
)
def test_we_open_pefts(graph, tmp_path, options):
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False, **options)
    (module := peft.get_peft_model(llama(), config).eval()).save_pretrained(tmp_path / "adapter")
    uf.tuning.load_adapter(graph, tmp_path / "adapter")
    assert_agree(graph, module)
