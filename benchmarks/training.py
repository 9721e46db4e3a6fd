"""Training and gradient workloads. Each function gives one that does a step and returns its result."""

import models
import numpy as np
from inference import images, require_compiled, tokens

ADAMW = {"lr": 1e-4, "weight_decay": 0.01}
SGD = {"lr": 1e-5, "momentum": 0.9}
HEAD = 0.05 * np.random.default_rng(1).standard_normal((384, 3), np.float32)


def _stepper(graph, logits, feeds, labels, optimizer):
    import unfreeze as uf

    loss = uf.losses.cross_entropy(logits, graph.placeholder("labels", "int64", logits.shape[:1]))
    trainer, feeds = uf.Trainer(loss, optimizer, engine="compiled"), feeds | {"labels": labels}
    require_compiled(trainer.explain(feeds))
    return lambda: trainer.step(feeds)


def torch_stepper(logits, labels, optimizer):
    import torch

    def step():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(logits(), torch.from_numpy(labels))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def unfreeze_minilm(threads):
    import unfreeze as uf

    graph = uf.load(models.minilm_file())
    graph.unfreeze()
    logits = uf.ops.mean(graph["last_hidden_state"], axis=1) @ graph.parameter("head", HEAD)
    return _stepper(graph, logits, tokens(8, 128), np.arange(8) % 3, uf.optim.AdamW(**ADAMW))


def pytorch_minilm(threads, compiled=False):
    import torch

    torch.set_num_threads(threads)
    model, head = models.minilm_module(), torch.tensor(HEAD, requires_grad=True)
    tensors = {name: torch.from_numpy(array) for name, array in tokens(8, 128).items()}
    optimizer = torch.optim.AdamW([*model.parameters(), head], fused=True, **ADAMW)
    model = torch.compile(model) if compiled else model
    return torch_stepper(lambda: model(**tensors)[0].mean(1) @ head, np.arange(8) % 3, optimizer)


def unfreeze_resnet(threads):
    import unfreeze as uf

    graph = uf.load(models.resnet_file())
    graph.unfreeze()
    return _stepper(graph, graph.outputs[0], images(4), np.arange(4), uf.optim.SGD(**SGD))


def pytorch_resnet(threads):
    import torch

    torch.set_num_threads(threads)
    model = models.folded_resnet_module().to(memory_format=torch.channels_last)
    pixels = torch.from_numpy(images(4)["pixel_values"]).to(memory_format=torch.channels_last)
    return torch_stepper(lambda: model(pixels)[0], np.arange(4), torch.optim.SGD(model.parameters(), fused=True, **SGD))


def unfreeze_pooled(file, feeds, time_axis, threads):
    """Classifies by the mean over time of the first three features."""
    import unfreeze as uf

    graph = uf.load(file())
    graph.unfreeze()
    logits, labels = uf.ops.mean(graph.outputs[0], axis=time_axis)[:, :3], _pooled_labels(feeds, time_axis)
    return _stepper(graph, logits, feeds, labels, uf.optim.AdamW(**ADAMW))


def pytorch_pooled(module, feeds, time_axis, threads):
    import torch

    torch.set_num_threads(threads)
    model, x = module().requires_grad_(), torch.from_numpy(feeds["x"])
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
    return torch_stepper(lambda: model(x)[0].mean(time_axis)[:, :3], _pooled_labels(feeds, time_axis), optimizer)


def _pooled_labels(feeds, time_axis):
    return np.arange(feeds["x"].shape[1 - time_axis]) % 3


def _mlp_data():
    random = np.random.default_rng(0)
    weights = [0.1 * random.standard_normal(shape, np.float32) for shape in ((64, 128), (128,), (128, 10), (10,))]
    return weights, random.standard_normal((32, 64), np.float32), random.integers(0, 10, 32)


def unfreeze_mlp(threads):
    import unfreeze as uf

    graph, (weights, x, labels) = uf.Graph(), _mlp_data()
    w, b, v, c = (graph.parameter(name, array) for name, array in zip("wbvc", weights, strict=True))
    logits = uf.ops.relu(graph.placeholder("x", "float32", ("batch", 64)) @ w + b) @ v + c
    return _stepper(graph, logits, {"x": x}, labels, uf.optim.SGD(lr=0.001))


def jax_mlp(threads):
    import jax

    weights, x, labels = _mlp_data()

    def loss(weights, x, labels):
        w, b, v, c = weights
        log_odds = jax.nn.log_softmax(jax.nn.relu(x @ w + b) @ v + c)
        return -jax.numpy.take_along_axis(log_odds, labels[:, None], 1).mean()

    @jax.jit
    def update(weights, x, labels):
        value, gradients = jax.value_and_grad(loss)(weights, x, labels)
        return value, [w - 0.001 * g for w, g in zip(weights, gradients, strict=True)]

    def step():
        value, weights[:] = update(weights, x, labels)
        return float(value)

    return step


def _vectors():
    """Multiples of 1/16, so that no contender's rounding lands on another side of a jump."""
    return np.round(16 * np.random.default_rng(0).standard_normal((2, 1_000_000, 3), np.float32)) / 16


def _objective(ops, crelu, a, b):
    wrapped = ops.mod(ops.cross(a, b), 2 + b * b)
    return ops.sum(crelu(ops.where(ops.greater_equal(wrapped, 1), wrapped - 1.5, ops.zeros_like(wrapped))) ** 2)


def unfreeze_vectors(threads):
    import unfreeze as uf

    graph, feeds = uf.Graph(), dict(zip("ab", _vectors(), strict=True))
    total = _objective(uf.ops, uf.ops.crelu, *(graph.placeholder(name, "float32", ("n", 3)) for name in "ab"))
    return lambda: list(graph.gradients(feeds, total, ["a", "b"], engine="compiled").values())


def jax_vectors(threads):
    import jax

    def crelu(x):
        return jax.numpy.concatenate([jax.nn.relu(x), jax.nn.relu(-x)], -1)

    gradient, arrays = (
        jax.jit(jax.grad(lambda a, b: _objective(jax.numpy, crelu, a, b), (0, 1))),
        list(map(jax.device_put, _vectors())),
    )
    return lambda: jax.block_until_ready(gradient(*arrays))
