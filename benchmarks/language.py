"""Decoding beside ONNX Runtime, and a LoRA step beside PEFT, on SmolLM2-135M. The contenders take turns.

python benchmarks/language.py decode MODEL.onnx... [--tokens 64] [--prompt 32]
python benchmarks/language.py step MODEL.onnx [--batch 4] [--length 128]

A MODEL is Optimum's export of HuggingFaceTB/SmolLM2-135M-Instruct, or a quantised copy of that.
"""

import argparse
import statistics
import time

import numpy as np
from measuring import SETTLE_SECONDS, seconds_in_turns

import unfreeze as uf
from unfreeze.api.graph import data_of
from unfreeze.language.decoder import Decoder
from unfreeze.language.objective import Objective
from unfreeze.language.stepping import Context, Stepper


def our_reader(path):
    stepper = Stepper(Decoder(data_of(uf.load(path)), head_size=64))
    return lambda: Context(stepper).read


def onnxruntime_reader(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = uf.get_threads()
    session = onnxruntime.InferenceSession(path, options)
    names = [item.name for item in session.get_inputs()]
    pasts = [name for name in names if name.startswith("past")]
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in pasts)]

    def start():
        cache = dict.fromkeys(pasts, np.zeros((1, 3, 0, 64), np.float32))

        def read(ids):
            total = cache[pasts[0]].shape[2] + len(ids)
            feeds = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, total), np.int64), **cache}
            feeds["position_ids"] = np.arange(total - len(ids), total)[None]
            logits, *presents = session.run(wanted, {name: feeds[name] for name in names})
            cache.update(zip(pasts, presents, strict=True))
            return logits[0, -1]

        return read

    return start


def decode(path, options):
    ids = np.random.default_rng(0).integers(1000, 20000, options.prompt + options.tokens).tolist()
    starts, rates, last = [our_reader(path), onnxruntime_reader(path)], [[], []], [None, None]
    for _ in range(options.rounds + 1):
        for side, start in enumerate(starts):
            (read := start())(ids[: options.prompt])
            time.sleep(SETTLE_SECONDS)
            began = time.perf_counter()
            for token in ids[options.prompt :]:
                last[side] = read([token])
            rates[side].append(options.tokens / (time.perf_counter() - began))
    assert np.corrcoef(*last)[0, 1] > 0.99, "the logits differ"
    ours, theirs = (statistics.median(own[1:]) for own in rates)
    print(f"{path}: {ours:.1f} tokens a second, ONNX Runtime {theirs:.1f}: {ours / theirs:.2f}x")


def our_step(path, ids):
    graph = uf.load(path)
    uf.tuning.add_lora(graph, "*_proj", rank=8)
    objective = Objective(Decoder(data_of(graph), head_size=64))
    trainer = uf.Trainer(objective.loss, uf.optim.AdamW(1e-4))
    feeds = objective.feeds([(row, np.ones(len(row), bool)) for row in ids])
    return lambda: trainer.step(feeds)


def peft_step(ids):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(uf.get_threads())
    base = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=8, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([item for item in model.parameters() if item.requires_grad], 1e-4, fused=True)

    def step():
        optimizer.zero_grad()
        loss = model(input_ids=torch.tensor(ids), labels=torch.tensor(ids), use_cache=False).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def train(path, options):
    ids = np.random.default_rng(0).integers(1000, 20000, (options.batch, options.length))
    steps = [our_step(path, ids), peft_step(ids)]
    print("first losses: {:.4f} and {:.4f}".format(*(step() for step in steps)))
    ours, theirs = seconds_in_turns(steps, options.rounds)
    print(f"{path}: a step takes {ours:.2f} s, PEFT {theirs:.2f} s: {theirs / ours:.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["decode", "step"])
    parser.add_argument("models", nargs="+")
    for name, default in {"tokens": 64, "prompt": 32, "batch": 4, "length": 128, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    for path in options.models:
        (decode if options.job == "decode" else train)(path, options)


if __name__ == "__main__":
    main()
