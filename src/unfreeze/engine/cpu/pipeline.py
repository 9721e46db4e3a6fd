"""The CPU back end: its passes, and the blueprint that is drawn from what they leave."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from unfreeze.core.program import Program
from unfreeze.core.variable import Variable, map_operands
from unfreeze.engine.compiler.ir.loops import THREADS, Buffer
from unfreeze.engine.compiler.ir.plans import Fallback
from unfreeze.engine.compiler.ir.references import References
from unfreeze.engine.compiler.passes.fusion import fuse, place_results
from unfreeze.engine.compiler.passes.lowering import lower
from unfreeze.engine.compiler.passes.pipeline import Pass, run_passes
from unfreeze.engine.compiler.passes.storage import choose_storage, separate_results
from unfreeze.engine.compiler.rules import RULES
from unfreeze.engine.cpu.blueprint import Blueprint, CheckStep, HostStep, KernelStep, Output, SizeWord
from unfreeze.engine.cpu.codegen import driver, steps, target
from unfreeze.engine.cpu.codegen.steps import CpuCompilation, Launch
from unfreeze.engine.threads import get_threads

PASSES: list[Pass[CpuCompilation]] = [
    lower,
    separate_results,
    choose_storage,
    fuse,
    place_results,
    steps.write_kernels,
    steps.chain_kernels,
    steps.emit_code,
    steps.hoist_packing,
    steps.plan_memory,
]


def make_blueprint(
    program: Program, shapes: Sequence[tuple[int, ...]], references: References, invariant: Collection[Variable]
) -> Blueprint:
    """`references` keeps the constants that are made on the way, so loading with it does not make them again."""
    host = target.host()
    work = CpuCompilation(program, shapes, references, RULES, host, host, get_threads(), invariant=invariant)
    run_passes(PASSES, work)
    assert work.arena is not None

    layout, name = driver.FrameLayout(), references.name
    outputs = [work.homes[value] for value in work.outputs]
    size_words = {atom: SizeWord(layout[atom], *place) for atom, place in work.symbols.items()}
    threads_word = layout[THREADS]
    pointer_words = [layout[buffer] for buffer in (*work.inputs, *outputs)]
    measure = driver.measure_code(layout, work.arena, work.assumptions, outputs)
    run = driver.run_code(layout, work.arena, list(zip(work.steps, work.codes, strict=True)))
    launches = {number: step for number, step in enumerate(work.steps) if isinstance(step, Launch)}
    return Blueprint(
        measure=measure,
        run=run,
        frame_length=len(layout),
        kernel_words={layout["kernel", code.text]: code.text for code in work.codes if code.text},
        array_words={
            word: name(key.array)
            for key, word in layout.words.items()
            if isinstance(key, Buffer) and key.home == "array"
        },
        size_words=size_words,
        threads_word=threads_word,
        pointer_words=pointer_words,
        outputs=[Output(item.dtype, [layout[item, axis] for axis in range(len(item.shape))]) for item in outputs],
        updated=[name(buffer.array) for buffer in work.updates],
        kernels={n: KernelStep(step.kind, name(list(step.nodes)), step.operations) for n, step in launches.items()},
        checks={
            number: CheckStep(name(check.node), check.extent, check.from_end)
            for number, step in launches.items()
            if (check := step.check)
        },
        fallbacks={
            number: _host_step(step, references, layout["script", number])
            for number, step in enumerate(work.steps)
            if isinstance(step, Fallback)
        },
    )


def _host_step(step: Fallback, references: References, script_word: int) -> HostStep:
    call, buffers = step.call, step.buffers
    node, op, attributes, constants = references.name((call.node, call.op, dict(call.attributes), call.constants))
    tensors = [(buffer.dtype, buffer.shape) for buffer in buffers]
    results = range(len(buffers) - len(call.results), len(buffers))
    operands = map_operands(buffers.index, step.operands)
    return HostStep(node, op, attributes, constants, tensors, operands, results, script_word)
