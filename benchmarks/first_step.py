"""Times whole processes, from their start to the end of the first AdamW step on two images, beside PyTorch."""

import subprocess
import sys
import tempfile

import models
import numpy as np
import training
from inference import images
from startup import seconds


def step(contender, name):
    feeds, labels = images(2), np.arange(2)
    if contender == "unfreeze":
        import unfreeze as uf

        graph = uf.load(models.vision_file(name))
        graph.unfreeze()
        loss = uf.losses.cross_entropy(graph.outputs[0], graph.placeholder("labels", "int64", (None,)))
        return uf.Trainer(loss, uf.optim.AdamW()).step(feeds | {"labels": labels})
    import torch

    model, pixels = models.vision_module(name), torch.from_numpy(feeds["pixel_values"])
    return training.torch_stepper(lambda: model(pixels)[0], labels, torch.optim.AdamW(model.parameters()))()


def main():
    print("| first step of | ours, cold cache | ours, warm cache | PyTorch |\n|---|---|---|---|")
    for name in models.VISION_TRANSFORMERS:
        subprocess.run([sys.executable, __file__, "export", name], check=True)
        with tempfile.TemporaryDirectory() as cache:
            times = [seconds([__file__, contender, name], cache) for contender in ("unfreeze", "unfreeze", "PyTorch")]
        print(f"| {name} | {' | '.join(f'{item:.1f} s' for item in times)} |", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["export", name]:
            models.vision_file(name)
        case [contender, name]:
            step(contender, name)
        case _:
            main()
