"""`make frameworks` runs these. The same network, written in each framework, is the judge."""

import copy
import pickle
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import unfreeze as uf

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
RANDOM = np.random.default_rng(0)
WEIGHTS = {"first.weight": RANDOM.normal(size=(3, 6)), "forward": RANDOM.normal(size=(6, 2))}
WEIGHTS = {name: np.float32(array) for name, array in WEIGHTS.items()}
X = np.float32(RANDOM.normal(size=(4, 3)))


def network(tanh, first, second, x):
    return tanh(tanh(x @ first) @ second)


@pytest.fixture(params=["reference", "compiled"])
def engine(request):
    return request.param


@pytest.fixture
def graph():
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", ("n", 3))
    network(uf.ops.tanh, *(graph.parameter(*entry) for entry in WEIGHTS.items()), x).rename("y")
    return graph


def native(x):
    return network(torch.tanh, *map(torch.tensor, WEIGHTS.values()), x)


def penalty_gradient(f, x):
    (slope,) = torch.autograd.grad(f(x := x.clone().requires_grad_()).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)[0]


TORCH_TRANSFORMS = {
    "second order": penalty_gradient,
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sin().sum())(x),
    "vmap of jacrev": lambda f, x: torch.func.vmap(torch.func.jacrev(lambda row: f(row[None])))(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),))[1],
    "hessian": lambda f, x: torch.func.hessian(lambda x: f(x).sin().sum())(x),
    "strided": lambda f, x: f(x.T.contiguous().T[::2]),
}


@pytest.mark.parametrize("name", TORCH_TRANSFORMS)
def test_torch_transforms(graph, engine, name):
    ours, theirs = (
        TORCH_TRANSFORMS[name](f, torch.tensor(X)) for f in (uf.interop.to_torch(graph, engine=engine), native)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_torch_compile_trains_at_any_batch_size(graph):
    layer = uf.interop.to_torch(graph)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for rows in (4, 3, 2):
        x, weights = torch.tensor(X[:rows]), [torch.tensor(array, requires_grad=True) for array in WEIGHTS.values()]
        ours = torch.autograd.grad(compiled(x=x).sin().sum(), [layer.first.weight, layer.forward_])
        torch.testing.assert_close(ours, torch.autograd.grad(network(torch.tanh, *weights, x).sin().sum(), weights))


def test_torch_state_is_loaded_copied_and_written_back(graph):
    layer, x = uf.interop.to_torch(graph), torch.tensor(X)
    doubled = {name: 2 * value for name, value in layer.state_dict().items()}
    wanted = network(torch.tanh, doubled["first.weight"], doubled["forward_"], x)
    torch.testing.assert_close(torch.func.functional_call(layer, doubled, x), wanted)
    twin = copy.deepcopy(layer)
    layer.load_state_dict(doubled)
    torch.testing.assert_close(pickle.loads(pickle.dumps(layer))(x), wanted)
    torch.testing.assert_close(twin(x), native(x))
    assert np.array_equal(graph["forward"].value, WEIGHTS["forward"])
    layer.write_back()
    assert graph.run({"x": X})["y"] == pytest.approx(wanted.numpy(), abs=1e-5)


def test_torch_with_several_outputs_and_bfloat16(graph):
    graph.outputs = ["y", uf.ops.argmax(graph["y"], 1)]
    x = torch.tensor(X, requires_grad=True)
    y, best = uf.interop.to_torch(graph)(x)
    assert torch.equal(best, native(x).argmax(1))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(native(x).sum(), x))
    torch.testing.assert_close(uf.interop.to_torch(graph.astype("bfloat16"))(x)[0], y.bfloat16(), atol=0.05, rtol=0)


def test_torch_names_a_wrong_device_or_shape(graph):
    with pytest.raises(uf.EngineError, match="'x' is on the device 'meta'"):
        uf.interop.to_torch(graph)(torch.ones(2, 3, device="meta"))
    with pytest.raises(uf.FeedError, match="expected shape"):
        uf.interop.to_torch(graph)(torch.ones(2, 4))


def total(f):
    return lambda *args: jax.numpy.sin(f(*args)).sum()


JAX_TRANSFORMS = {
    "grad": lambda f: jax.grad(total(f), (0, 1)),
    "jit of grad": lambda f: jax.jit(jax.grad(total(f))),
    "second order": lambda f: jax.grad(total(jax.grad(total(f), 1)), (0, 1)),
    "per example": lambda f: jax.vmap(jax.grad(lambda p, row: total(f)(p, row[None])), (None, 0)),
}


@pytest.mark.parametrize("name", JAX_TRANSFORMS)
def test_jax_transforms(graph, engine, name):
    function, parameters = uf.interop.to_jax(graph, engine=engine)
    functions = function, lambda p, x: network(jax.numpy.tanh, p["first.weight"], p["forward"], x)
    ours, theirs = (jax.tree.leaves(JAX_TRANSFORMS[name](f)(parameters, X)) for f in functions)
    for got, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4, rtol=1e-4)


def test_jax_feeds_int64_without_x64():
    graph = uf.Graph()
    uf.ops.take(graph.parameter("table", X), graph.placeholder("ids", "int64", ("n",)), 0)
    function, parameters = uf.interop.to_jax(graph)
    gradient = jax.grad(lambda p: function(p, ids=np.array([1, 1, 3])).sum())(parameters)
    assert gradient["table"][:, 0].tolist() == [0, 2, 0, 1]


def test_the_manual():
    page = (Path(__file__).parents[2] / "docs" / "how-to" / "frameworks.md").read_text(encoding="utf-8")
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert "to_jax" in code
    exec(code, {})
