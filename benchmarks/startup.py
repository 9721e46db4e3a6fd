"""Times whole processes, from their start to MiniLM's first result, and the import alone. Rounds take turns."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import models

FEEDS = "i = numpy.ones((1, 16), int); feeds = dict(input_ids=i, attention_mask=i, token_type_ids=0 * i)"
OURS = f"import sys, numpy, unfreeze; {FEEDS}; unfreeze.load(sys.argv[1]).run(feeds)"
THEIRS = f"import sys, numpy, onnxruntime; {FEEDS}; onnxruntime.InferenceSession(sys.argv[1]).run(None, feeds)"
ROUNDS = 7


def seconds(arguments, cache):
    settings = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=settings | {"UNFREEZE_CACHE_DIR": cache}, check=True)
    return time.perf_counter() - start


def main():
    path = models.minilm_file()
    print("| from process start to | ours | peer | its time | our time over its |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as warm:
        seconds(["-c", OURS, path], warm)
        for name, ours, peer, theirs, cached in [
            ("the end of `import unfreeze`", "import unfreeze", "`import numpy`", "import numpy", True),
            ("MiniLM's first result, warm cache", OURS, "ONNX Runtime", THEIRS, True),
            ("MiniLM's first result, cold cache", OURS, "ONNX Runtime", THEIRS, False),
        ]:
            pairs = []
            for _ in range(ROUNDS):
                with tempfile.TemporaryDirectory() as cold:
                    pairs.append([seconds(["-c", code, path], warm if cached else cold) for code in (ours, theirs)])
            own, other = map(statistics.median, zip(*pairs, strict=True))
            print(f"| {name} | {own:.2f} s | {peer} | {other:.2f} s | {own / other:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
