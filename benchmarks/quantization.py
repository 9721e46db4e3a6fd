"""`quantize` beside ONNX Runtime's quantisers at the same bits. ONNX Runtime runs the files, on unseen examples.

python benchmarks/quantization.py [image] [text]

Each of ONNX Runtime's files is also handed to `finetune --teacher`, with the examples that it was calibrated on.

The image model is ResNet-18, on crops of the photographs that come with scikit-image; no photograph is both seen and
unseen. The text model is MiniLM, on sentences of Python's own documentation.
"""

import logging
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import models
import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import unfreeze as uf

SEEN, UNSEEN = ("astronaut", "coffee", "rocket", "camera", "coins"), ("chelsea", "hubble_deep_field", "clock", "page")


def crops(names, count):
    from PIL import Image
    from skimage import data

    random, images, found = np.random.default_rng(0), [Image.fromarray(getattr(data, n)()) for n in names], []
    for number in range(count):
        image = images[number % len(images)].convert("RGB")
        side = random.uniform(0.4, 1) * min(image.size)
        left, top = (random.uniform(0, size - side) for size in image.size)
        found.append(np.asarray(image.resize((128, 128), box=(left, top, left + side, top + side))) / 255)
    pixels = (np.array(found) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return [{"x": np.float32(part).transpose(0, 3, 1, 2).copy()} for part in np.split(pixels, count // 16)]


def resnet(folder):
    import timm
    import torch

    module, path = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), folder / "resnet.onnx"
    options = {"input_names": ["x"], "dynamic_axes": {"x": [0]}, "dynamo": False, "opset_version": 20}
    torch.onnx.export(module, (torch.zeros(1, 3, 128, 128),), path, **options)
    onnx.save(onnx.version_converter.convert_version(onnx.load(path), 21), path)
    seen = crops(SEEN, 160)
    np.savez(data := folder / "seen.npz", x=np.concatenate([feeds["x"] for feeds in seen]))
    return path, data, seen, crops(UNSEEN, 96)


def minilm(folder):
    from transformers import AutoTokenizer

    parts = {part for text in topics.values() for part in re.split(r"(?<=\.) ", " ".join(text.split()))}
    texts = sorted((part for part in parts if 40 < len(part) < 120), key=lambda part: (len(part), part))
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def batches(own):
        return [dict(tokenizer(own[n : n + 16], padding=True, return_tensors="np")) for n in range(0, len(own), 16)]

    uf.load(models.minilm_file()).save(path := folder / "minilm.onnx", opset=21)  # the peer needs it for int4
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    (data := folder / "seen.txt").write_text("\n".join(seen := texts[::4][:320]), "utf-8")
    return path, data, batches(seen), batches(texts[1::8][:160])


def results(path, batches):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = uf.get_threads(), 3
    options.add_session_config_entry("session.x64quantprecision", "1")  # or products of bytes saturate on AVX2
    session = onnxruntime.InferenceSession(path, options)
    outputs = ((session.run(None, feeds)[0], feeds.get("attention_mask")) for feeds in batches)
    return np.concatenate([output if mask is None else output[mask == 1] for output, mask in outputs])


def static(weights):
    def write(path, seen, out):
        class Batches(quantization.CalibrationDataReader):
            left = iter(seen)

            def get_next(self):
                return next(self.left, None)

        kinds = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType[weights]}
        quantization.quantize_static(path, out, Batches(), per_channel=True, **kinds)

    return write


def in_blocks(path, seen, out):
    quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=32, op_types_to_quantize=("MatMul", "Gather"))
    quantizer.process()
    onnx.save(quantizer.model.model, out)


def teach(path, data, small, out):
    command = "finetune", small, "--teacher", path, "--data", data, "--keep-quantized", "--out", out
    subprocess.run([Path(sys.executable).with_name("unfreeze"), *command], check=True, stdout=sys.stderr)


CASES = {
    "image": (resnet, [("int8", "uint8", static("QInt8")), ("int4", "uint8", static("QInt4"))]),
    "text": (minilm, [("int8", "uint8", static("QInt8")), ("int4", "float", in_blocks)]),
}


def main():
    logging.disable(logging.WARNING)
    print("| model | weights, activations | quantiser | MB | error | same top class |\n|---|---|---|---|---|---|")
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            make, forms = CASES[case]
            path, data, seen, unseen = make(Path(folder))
            want = results(path, unseen)
            for weights, activations, peer in forms:
                theirs, taught, ours = (Path(folder) / f"{weights} {name}.onnx" for name in ("peer", "taught", "ours"))
                peer(path, seen, theirs)
                teach(path, data, theirs, taught)
                uf.quantization.quantize(uf.load(path), seen, weights, activations).save(ours)
                for name, out in {
                    "ONNX Runtime": theirs,
                    "ONNX Runtime, then taught": taught,
                    "unfreeze": ours,
                }.items():
                    got = results(out, unseen)
                    same = f"{np.mean(got.argmax(1) == want.argmax(1)):.0%}" * (case == "image")
                    figures = f"{out.stat().st_size / 1e6:.1f} | {np.mean((got - want) ** 2) / want.var():.3g} | {same}"
                    print(f"| {make.__name__} | {weights}, {activations} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
