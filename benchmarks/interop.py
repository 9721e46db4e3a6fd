"""Times MiniLM inside a PyTorch training step, as a graph and as the native module, in turns.

python benchmarks/interop.py [--batch 8] [--length 128] [--rounds 7]
"""

import argparse

import models
import torch
from measuring import seconds_in_turns

import unfreeze as uf


def stepper(encoder, feeds):
    torch.manual_seed(0)
    head, labels = torch.nn.Linear(384, 3), torch.arange(len(feeds["input_ids"])) % 3
    optimizer = torch.optim.AdamW([*encoder.parameters(), *head.parameters()], 1e-5, fused=True)

    def step():
        optimizer.zero_grad()
        hidden = encoder(**feeds)
        hidden = hidden if isinstance(hidden, torch.Tensor) else hidden[0]
        loss = torch.nn.functional.cross_entropy(head(hidden.mean(1)), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"batch": 8, "length": 128, "rounds": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    ids = torch.randint(1000, 20000, (options.batch, options.length), generator=torch.Generator().manual_seed(0))
    feeds = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    graph = uf.load(models.minilm_file())
    graph.unfreeze()
    steps = [stepper(encoder, feeds) for encoder in (uf.interop.to_torch(graph), models.minilm_module())]
    torch.testing.assert_close(*([step() for _ in range(3)] for step in steps), rtol=1e-3, atol=0)
    ours, native = seconds_in_turns(steps, options.rounds)
    print(f"A step: {1000 * ours:.0f} ms as a graph, {1000 * native:.0f} ms native ({native / ours:.2f}x)")


if __name__ == "__main__":
    main()
