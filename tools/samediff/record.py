"""Has ND4J build, save, run and differentiate some graphs, for tests that need no Java. Run `make samediff` first."""

import sys
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
METHODS = {
    *("nn.cReLU", "nn.layerNorm", "nn.linear", "nn.dotProductAttention", "math.standardize", "math.squaredNorm"),
    *("cnn.conv1d", "cnn.depthWiseConv2d", "cnn.avgPooling2d", "rnn.lstmLayer", "loss.softmaxCrossEntropy"),
    *("sd.variance", "sd.stridedSlice", "sd.unsortedSegmentMean"),
}


def main():
    sys.path.insert(0, str(ROOT))
    from tests.support.nd4j_driver import Driver
    from tests.with_nd4j.namespace_calls import CALLS

    nd4j, arrays = Driver(), {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "theirs.fb"
        for method, arguments in dict(call for call in CALLS if call[0] in METHODS).items():
            names = nd4j.ask("build", method=method, arguments=arguments)
            nd4j.ask("save", path=path)
            arrays[f"{method} file"] = np.fromfile(path, np.uint8)
            results = nd4j.ask("output", names=names["outputs"])
            gradients = nd4j.ask("gradients", loss="loss", names=names["parameters"])
            arrays |= {f"{method} result {name}": array for name, array in results.items()}
            arrays |= {f"{method} gradient {name}": array for name, array in gradients.items()}
    nd4j.close()
    np.savez_compressed(ROOT / "tests" / "data" / "nd4j_recorded.npz", **arrays)


if __name__ == "__main__":
    main()
