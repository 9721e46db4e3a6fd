"""Small files with the structure that exporters give a transformer and a residual network."""

import numpy as np

from tests.support.helpers import normal, write_onnx


def transformer(path):
    """Opset 11, with shapes computed in the graph and with layer norm and GELU spelled out."""
    text = """
    <ir_version: 6, opset_import: ["" : 11]>
    encoder (int64[batch, length] ids, int64[batch, length] mask) => (float[batch, length, 32] hidden)
    <int64 zero = {0}, int64 one = {1}, int64[1] start = {0}, int64[2] heads = {2, 16}, int64[1] width = {32},
     float unit = {1}, float huge = {-1e30}, float root = {4}, float two = {2}, float[1] epsilon = {1e-5}>
    {
        shape = Shape(ids)
        length = Gather(shape, one)
        stop = Unsqueeze<axes = [0]>(length)
        places = Slice(position_ids, start, stop)
        ["/embeddings/Gather"] words = Gather(word_table, ids)
        ["/embeddings/Gather_1"] positions = Gather(position_table, places)
        x = Add(words, positions)
        split = Concat<axis = 0>(shape, heads)
        ["/encoder/query/MatMul"] q = MatMul(x, matmul_1)
        ["/encoder/key/MatMul"] k = MatMul(x, matmul_2)
        q4 = Reshape(q, split)
        k4 = Reshape(k, split)
        v4 = Reshape(x, split)
        qt = Transpose<perm = [0, 2, 1, 3]>(q4)
        kt = Transpose<perm = [0, 2, 3, 1]>(k4)
        vt = Transpose<perm = [0, 2, 1, 3]>(v4)
        raw = MatMul(qt, kt)
        scaled = Div(raw, root)
        mask4 = Unsqueeze<axes = [1, 2]>(mask)
        kept = Cast<to = 1>(mask4)
        dropped = Sub(unit, kept)
        penalty = Mul(dropped, huge)
        scores = Add(scaled, penalty)
        attention = Softmax<axis = 3>(scores)
        mixed = MatMul(attention, vt)
        back = Transpose<perm = [0, 2, 1, 3]>(mixed)
        merge = Concat<axis = 0>(shape, width)
        context = Reshape(back, merge)
        error = Erf(context)
        gate = Add(error, unit)
        activated = Mul(context, gate)
        residual = Add(activated, x)
        mean = ReduceMean<axes = [-1]>(residual)
        centred = Sub(residual, mean)
        squared = Pow(centred, two)
        variance = ReduceMean<axes = [-1]>(squared)
        padded = Add(variance, epsilon)
        deviation = Sqrt(padded)
        normalised = Div(centred, deviation)
        ["/encoder/norm/Mul"] hidden = Mul(normalised, gain)
    }"""
    matrices = {f"matmul_{number}": 0.2 * normal(32, 32, seed=number) for number in (1, 2)}
    tables = {"word_table": normal(50, 32), "position_table": normal(64, 32), "position_ids": np.arange(64)}
    return write_onnx(path, text, gain=np.ones(32, np.float32), **matrices, **tables)


def tokens(batch, length):
    random = np.random.default_rng([batch, length])
    mask = np.arange(length) < random.integers(1, length + 1, (batch, 1))
    return {"ids": random.integers(0, 50, (batch, length)), "mask": mask.astype(np.int64)}


def residual_network(path):
    text = """
    network (float[batch, 3, height, width] image) => (float[batch, 5] logits)
    {
        stem = Conv<strides = [2, 2], pads = [2, 2, 2, 2]>(image, stem_weight)
        normed = BatchNormalization(stem, scale, bias, running_mean, running_variance)
        active = Relu(normed)
        pooled = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(active)
        branch = Conv<auto_pad = "SAME_UPPER">(pooled, branch_weight, branch_bias)
        joined = Add(branch, pooled)
        block = Relu(joined)
        average = GlobalAveragePool(block)
        flat = Flatten(average)
        logits = Gemm<transB = 1>(flat, head, head_bias)
    }"""
    vectors = {name: normal(20, seed=n) for n, name in enumerate(["scale", "bias", "running_mean", "branch_bias"])}
    kernels = {"stem_weight": 0.1 * normal(20, 3, 5, 5), "branch_weight": 0.1 * normal(20, 20, 3, 3)}
    head = {"head": normal(5, 20), "head_bias": normal(5)}
    return write_onnx(path, text, running_variance=1 + normal(20) ** 2, **vectors, **kernels, **head)
