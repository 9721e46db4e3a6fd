"""What must agree for any graph. Each comparison yields one outcome for each check, and raises on a finding.

Lines of an outcome after the first are details for the log.
"""

import contextlib
import dataclasses
import functools
import os
import warnings
from unittest import mock

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import onnx
import onnx.reference
import onnxruntime

import unfreeze as uf
from tests.engine.differential.oracle import distance, judge
from tests.support import guard_pages
from unfreeze.api.graph import graph_around
from unfreeze.core import dtypes
from unfreeze.core.body import Body
from unfreeze.engine.cpu.codegen import target
from unfreeze.engine.cpu.runtime import jit
from unfreeze.engine.cpu.runtime.pool import shared_pool

# Unoptimised code otherwise comes from a quick instruction selector, which widens some scalar loads to 16 bytes and so
# runs into the fences. The library never uses it for kernels.
llvm.set_option("", "-fast-isel=0")

OPTIMISED_SHARE = float(os.environ.get("UNFREEZE_TEST_OPTIMISED_SHARE", "0.0625"))
WIDTHS = ((16, 32), (32, 16), (64, 32))
NO_SLOPE = {"stop_gradient", "straight_through", "round_straight_through", "fake_quantize", "bitcast", "narrow_cast"}
"""Their gradients are not their slopes, or they mean something else in float64."""


def _reference(case, side):
    return case.graph.run(case.feeds[side], case.outputs, "reference")


def _judged(case, side, got, foreign=False):
    want = {item.name: case.values[side][item] for item in case.outputs}
    return judge(got, want, functools.partial(_reference, case, side), foreign)


def _op_names(nodes):
    bodies = [value for node in nodes for value in node.attributes.values() if isinstance(value, Body)]
    return {node.op.name for node in nodes}.union(*(_op_names(body.program.nodes) for body in bodies))


def _feeds_of(graph, feeds):
    return {name: array for name, array in feeds.items() if name in graph}


def types(case, folder):
    """What was inferred without data holds for the data, however that is laid out."""
    for side in (0, 1):
        for item in case.outputs:
            array = case.values[side][item]
            assert array.dtype == item.dtype, f"{item!r} gave {array.dtype}"
            for declared, size in zip(item.shape, array.shape, strict=True) if item.shape is not None else ():
                assert not isinstance(declared, int) or declared == size, f"{item!r} gave {array.shape}"
    yield _judged(case, 0, _reference(case, 0))


@contextlib.contextmanager
def compiling(fenced, host, optimised):
    addresses_of = jit.addresses_of
    with (
        guard_pages.fences() if fenced else contextlib.nullcontext(),
        mock.patch.object(target, "host", return_value=host),
        mock.patch.object(
            jit, "addresses_of", lambda texts: addresses_of([(text, on and optimised) for text, on in texts])
        ),
    ):
        yield


def _has_winograd_at_extremes(case, side):
    """It adds the elements of a window before it multiplies, so an infinity may give NaN, as Numerics says."""
    values = case.values[side]
    weights = [values.get(node.inputs[1]) for node in case.nodes if node.op.name in ("conv", "conv_transpose")]
    if not any(
        w is not None and w.dtype == np.float32 and w.shape[2:] == (3, 3) and max(w.shape) >= 32 for w in weights
    ):
        return False
    floats = [array for array in values.values() if isinstance(array, np.ndarray) and array.dtype == np.float32]
    return not all((np.abs(array) < 1e6).all() for array in floats)


def compiled(case, folder):
    """Fences take the place of the arena, so a share of the graphs runs without them. Some get another vector width.

    LLVM's optimiser takes several times as long as all else together, so most kernels are compiled as we wrote them.
    That also keeps every load that we asked for, which is the harder test for the fences.
    """
    random = np.random.default_rng(case.seed)
    fenced, width = guard_pages.AVAILABLE and random.random() < 0.8, random.integers(20)
    host = target.Target(*WIDTHS[width]) if width < len(WIDTHS) else target.host()
    optimised = random.random() < OPTIMISED_SHARE
    graph = graph_around(case.graph._data)  # with no plans yet
    shared_pool()
    for side, feeds in enumerate(case.feeds):
        before = {name: np.array(array) for name, array in feeds.items()}
        with compiling(fenced, host, optimised):
            got = graph.run(feeds, case.outputs, "compiled")
        assert all(feeds[name].tobytes() == array.tobytes() for name, array in before.items()), "a feed was changed"
        if _has_winograd_at_extremes(case, side):
            yield "not compared: Winograd at extreme values"
            continue
        _judged(case, side, got)
        yield f"agree, {'under guard pages' if fenced else 'in the arena'}{', optimised' * optimised}"


def _slopes(function, step):
    left, middle, right = function(-step), function(0.0), function(step)
    return (middle - left) / step, (right - middle) / step


def finite_differences(case, folder):
    """In float64, along a random direction. The differences have to agree among themselves before they may judge."""
    names = [item.name for item in case.outputs if dtypes.is_float(item.dtype)]
    if not (names and case.smooth) or NO_SLOPE & _op_names(case.nodes):
        return
    random = np.random.default_rng(case.seed)
    try:
        graph = case.graph.extract(names)
        if any(item.dtype == np.complex64 for item in graph.variables):
            return
        graph = graph.astype("float64")
    except (uf.OpError, uf.GraphError):  # some ops take only float32
        return
    feeds = _feeds_of(graph, case.feeds[random.integers(2)])
    point = {item.name: np.array(feeds[item.name], np.float64) for item in graph.inputs if item.dtype.kind == "f"}
    if not point or any(np.isin(array, [0, 1, -1, 0.5, 2.5]).any() for array in point.values()):
        return  # at such points two kinks may cancel, which differences cannot see
    direction = {name: random.standard_normal(array.shape) * (np.abs(array) > 1e-9) for name, array in point.items()}

    @functools.cache
    def values(step):
        return graph.run(feeds | {name: point[name] + step * direction[name] for name in point}, names, "reference")

    def projected(step):
        moved = values(step)
        if any(moved[name].shape != weights[name].shape for name in names):
            return np.nan
        return sum(np.vdot(moved[name], weights[name]) for name in names)

    try:
        weights = {name: random.standard_normal(array.shape) for name, array in values(0.0).items()}
        gradients = graph.gradients(feeds | point, names, list(point), list(weights.values()), "reference")
        slopes = [_slopes(projected, step) for step in (1e-5, 1e-6)]
    except (uf.GradientError, uf.OpError):
        yield "not compared: no gradient there"
        return
    terms = np.concatenate([(gradients[name] * direction[name]).ravel() for name in point])
    rounding = 1e-14 / 1e-6 * sum(np.vdot(np.abs(values(0.0)[name]), np.abs(weights[name])) for name in names)
    (coarse, fine), (wide, narrow) = np.mean(slopes, 1), np.abs(np.diff(slopes)[:, 0])
    scale = np.linalg.norm(terms) + abs(fine) + 1e-3
    if not np.isfinite([*np.ravel(slopes), scale, rounding]).all():
        yield "not compared: not finite"
    elif narrow > 0.2 * wide + rounding or abs(coarse - fine) + narrow + rounding > 1e-3 * scale:
        yield "not compared: a kink or too few digits"  # on a smooth function, both sides close in with the step
    else:
        allowed = 1e-6 * scale + 4 * abs(coarse - fine) + rounding + narrow
        assert abs(terms.sum() - fine) <= allowed, f"the gradient gives a slope of {terms.sum()}, not {fine}"
        yield "close"


def _saved(case, path):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            case.graph.save(path, case.outputs)
    except uf.UnsupportedOpError:
        return False
    return True


def _reloaded(case, path, side):
    graph = uf.load(path)
    return graph.run(_feeds_of(graph, case.feeds[side]), [item.name for item in case.outputs], "reference")


def ufz(case, folder):
    case.graph.save(folder / "graph.ufz", case.outputs)
    side = case.seed % 2
    want = _reference(case, side)
    for name, got in _reloaded(case, folder / "graph.ufz", side).items():
        assert (got.dtype, got.shape) == (want[name].dtype, want[name].shape), f"{name} changed its type"
        assert not distance(got, want[name]).any(), f"{name} changed"
    yield "equal"


def _may_leave_its_range(factors, axis):
    limits, powers = ml_dtypes.finfo(factors.dtype), np.log2(np.abs(factors.astype(np.float64)))
    powers = np.nan_to_num(powers, nan=0, posinf=0, neginf=0)
    return np.any(powers.clip(min=0).sum(axis) >= limits.maxexp) or np.any(powers.clip(max=0).sum(axis) < limits.minexp)


def _documented_difference(case, side):
    """What docs/reference/onnx-export.md says may differ in a saved file."""
    if case.graph._data.run_counter is not None:
        return "random draws"
    arrays = [array for array in case.values[side].values() if isinstance(array, np.ndarray)]
    if any(array.dtype.kind == "c" and not np.isfinite(array).all() for array in arrays):
        return "complex numbers that are not finite"
    for node in case.nodes:
        name, operand = node.op.name, case.values[side].get(node.inputs[0]) if node.inputs else None
        if isinstance(operand, np.ndarray) and dtypes.is_float(operand.dtype):
            finite = np.isfinite(operand).all()
            if not finite and ("pool" in name or name in ("sort", "argsort", "top_k")):
                return "pooling or sorting of NaN"
            if name == "mean" and not operand.size:
                return "the mean of nothing"
            if name == "linear_recurrence" and not finite:
                return "the gradient of cumprod at an infinity"
            if name in ("prod", "cumprod", "linear_recurrence") and _may_leave_its_range(
                operand, node.attributes["axis"]
            ):
                return "a product that may overflow on the way"
    return None


def _overflows_in_a_reduction(case, side):
    """ONNX Runtime saturates there."""
    for node in case.nodes:
        if node.op.name in ("sum", "prod") and node.inputs[0].dtype.kind in "iu":
            sizes = np.abs(case.values[side][node.inputs[0]].astype(np.float64))
            bound = getattr(np, node.op.name)(np.maximum(sizes, 1), node.attributes["axis"])
            if np.any(bound >= (2**31 if node.inputs[0].dtype.itemsize <= 4 else 2**53)):
                return "integers that may overflow in a reduction"
    return None


def _round_trip(case, path):
    if not _saved(case, path):
        yield "not compared: refused"
    elif reason := _documented_difference(case, side := case.seed % 2):
        yield f"not compared: {reason}"
    else:
        yield _judged(case, side, _reloaded(case, path, side), foreign=True)


def fb(case, folder):
    return _round_trip(case, folder / "graph.fb")


def onnx_file(case, folder):
    return _round_trip(case, folder / "graph.onnx")


def _session(path, optimised):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def onnx_runtime(case, folder):
    """The runtime has faults of its own. It is overruled only if the standard's evaluator sides with us."""
    path, names = folder / "graph.onnx", [item.name for item in case.outputs]
    inputs = case.graph.extract(case.outputs).inputs
    if not all(item.dtype.isbuiltin == 1 and item.dtype.kind != "c" for item in (*inputs, *case.outputs)):
        return  # it cannot be given these
    if "decode_image" in _op_names(case.nodes) or not _saved(case, path):
        return
    model = onnx.load(path)
    judges = {
        "": functools.cache(lambda: _session(path, True)),
        ", but its optimiser is overruled": lambda: _session(path, False),
        ", but it is overruled by onnx.reference": lambda: onnx.reference.ReferenceEvaluator(model),
    }
    for side in (0, 1):
        if reason := _documented_difference(case, side) or _overflows_in_a_reduction(case, side):
            yield f"not compared: {reason}"
            continue
        given, failures = {item.name: case.values[side][case.graph[item.name]] for item in model.graph.input}, []
        for remark, session in judges.items():
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    got = session().run(names, {name: np.array(array, order="C") for name, array in given.items()})
                outcome = _judged(case, side, dict(zip(names, map(np.asarray, got), strict=True)), foreign=True)
                yield "\n".join([outcome + remark, *map(str, failures[:1])])
                break
            except Exception as error:
                failures.append(error)
        else:
            is_empty = any(isinstance(array, np.ndarray) and not array.size for array in case.values[side].values())
            if not is_empty or any(isinstance(error, AssertionError) for error in failures[:2]):
                raise failures[0]
            yield f"not compared: the runtime stops at an empty tensor\n{failures[0]}"


COMPARISONS = {item.__name__: item for item in (types, compiled, finite_differences, ufz, onnx_file, fb, onnx_runtime)}


def compare(name, case, folder):
    with np.errstate(all="ignore"):
        return list(COMPARISONS[name](case, folder))


def narrowed(name, case, folder):
    """The case cut down to the first variable on which the comparison fails, if it fails on one alone."""
    for item in (output for node in case.nodes for output in node.outputs if not output._type.containers):
        smaller = dataclasses.replace(case, outputs=[item])
        try:
            compare(name, smaller, folder)
        except Exception:
            return smaller
    return case
