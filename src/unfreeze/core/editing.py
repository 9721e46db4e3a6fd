"""Edits in place. Each is checked in full before anything changes, so a refused one leaves the graph as it was."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from unfreeze._util.errors import GraphError, OpError
from unfreeze.core.graph import Call, GraphData
from unfreeze.core.variable import Node, Variable, flatten, map_operands, producer
from unfreeze.core.walk import leaves, nodes_between


def rewire(graph: GraphData, calls: Mapping[Node, Call]) -> None:
    """Makes each node compute its call instead. Its outputs stay the same variables."""
    if not calls:
        return
    inputs = {node: flatten(call.operands) for node, call in calls.items()}
    order = _running_order(graph.nodes, inputs)
    _require_no_stale_derivative(graph, order, inputs)
    try:
        types = graph.infer_again(order, {}, calls)
    except OpError as error:
        raise GraphError(f"the edit of {next(iter(calls))} does not fit, and was not made: {error}") from None

    former = {item for node in calls for item in node.inputs if item.kind == "result"}
    for node, call in calls.items():
        node.op, node.operands, node.attributes = call.op, map_operands(graph.adopt, call.operands), call.attributes
        node.inputs = inputs[node]
    graph.set_types(types)
    graph.restructure(order)
    graph.cut_loose.update(graph.unused(former))
    graph.rewirings += 1


def _running_order(nodes: Sequence[Node], inputs: Mapping[Node, list[Variable]]) -> list[Node]:
    """`nodes`, some with other `inputs`, moved only as far as those require."""
    done: dict[Node, None] = {}
    for root in nodes:
        path = {} if root in done else {root: iter(inputs.get(root, root.inputs))}
        stack = list(path)
        while stack:
            variable = next(path[stack[-1]], None)
            if variable is None:
                del path[stack[-1]]
                done[stack.pop()] = None
            elif (source := producer(variable)) in path:
                raise GraphError(f"the edit would make a cycle, in which {variable.name!r} is computed from itself")
            elif source is not None and source not in done:
                path[source] = iter(inputs.get(source, source.inputs))
                stack.append(source)
    return list(done)


def _require_no_stale_derivative(graph: GraphData, order: list[Node], inputs: Mapping[Node, list[Variable]]) -> None:
    for derivation in graph.derivations:
        edited = [node for node in inputs if node in derivation.sources or node in derivation.nodes]
        if not edited:
            continue
        active = set(derivation.wrt)
        for nodes, changed in ((graph.nodes, {}), (order, inputs)):  # before the edit, and after it
            for node in nodes:
                if not active.isdisjoint(changed.get(node, node.inputs)):
                    active.update(node.outputs)
        for node in edited:
            if not active.isdisjoint([*node.inputs, *inputs[node]]):
                derivative = max(derivation.nodes, key=lambda item: item.serial).outputs[0]
                raise GraphError(
                    f"editing {node} would leave the derivative {derivative.name!r} stale; "
                    "remove that with graph.prune(outputs), edit, and differentiate again"
                )


def replace(graph: GraphData, old: Variable, new: Variable) -> None:
    graph.require_changeable(old)
    if old is new:
        return
    upstream = set(nodes_between((), [new]))

    def swapped(variable: Variable) -> Variable:
        return new if variable is old else variable

    calls = {
        node: Call(node.op, map_operands(swapped, node.operands), node.attributes)
        for node in graph.readers(old)
        if node not in upstream
    }
    if graph.readers(old) and not calls and old not in (graph.outputs or ()) and graph.readers(new):
        raise GraphError(f"the edit would make a cycle, as every reader of {old.name!r} helps to compute {new.name!r}")
    rewire(graph, calls)
    graph.cut_loose.add(old)
    graph.cut_loose.discard(new)
    graph.states = {state: swapped(following) for state, following in graph.states.items()}
    if graph.outputs is not None:
        graph.outputs = list(map(swapped, graph.outputs))


def with_states(graph: GraphData, outputs: Sequence[Variable]) -> list[Variable]:
    """`outputs`, and the next values of the stored states that they depend on."""
    roots = list(outputs)
    while True:
        read = set(leaves(nodes_between((), roots), roots)) if graph.states else ()
        more = [new for old, new in graph.states.items() if old.kind == "constant" and old in read and new not in roots]
        if not more:
            return roots
        roots += more


def prune(graph: GraphData, outputs: Sequence[Variable]) -> list[str]:
    needed = set(nodes_between((), with_states(graph, outputs)))
    kept = {item for node in needed for item in (*node.inputs, *node.outputs)}.union(outputs)
    dead = [variable for variable in graph.variables.values() if variable not in kept]
    remove(graph, dead)
    if graph.outputs is not None or set(graph.default_outputs()) != set(outputs):
        graph.outputs = list(outputs)
    return [variable.name for variable in dead]


def remove_if_unread(graph: GraphData, candidates: Collection[Node]) -> None:
    """Removes those of `candidates` that nothing else needs, and the literals that only they read."""
    read = {*(graph.outputs or ()), *graph.states.values()}
    dead: list[Node] = []
    for node in reversed(graph.nodes):
        if node in candidates and read.isdisjoint(node.outputs):
            dead.append(node)
        else:
            read.update(node.inputs)
    unread = {item for node in dead for item in node.inputs if item not in read}
    graph.cut_loose |= unread
    remove(graph, [*(item for node in dead for item in node.outputs), *(unread & graph.literals)])


def remove(graph: GraphData, variables: Iterable[Variable]) -> None:
    gone = set(variables)
    if not gone:
        return
    for variable in gone:
        graph.disown(variable)
        if graph.eager is not None:
            graph.eager.examples.pop(variable, None)
    for marked in (graph.literals, graph.baked, graph.cut_loose):
        marked.difference_update(gone)
    graph.states = {old: new for old, new in graph.states.items() if old not in gone and new not in gone}
    if graph.run_counter in gone:
        graph.run_counter = None
    graph.restructure([node for node in graph.nodes if gone.isdisjoint(node.outputs)])
    alive = set(graph.nodes)
    for derivation in graph.derivations:
        derivation.nodes &= alive
        derivation.sources &= alive
        derivation.wrt -= gone
    graph.derivations = [derivation for derivation in graph.derivations if derivation.nodes]
    if graph.eager is not None:
        graph.eager.forget()
