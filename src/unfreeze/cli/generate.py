"""`unfreeze generate`: text from a language model."""

from __future__ import annotations

import itertools
import json
import sys
from pathlib import Path
from typing import Any

import click

from unfreeze._util.errors import DataError
from unfreeze.cli.output import printable_lines, status
from unfreeze.cli.training import COUNT, Number

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _messages(path: Path) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise DataError(f"cannot read {str(path)!r} as a JSON list of messages: {error}") from None
    return content.get("messages") if isinstance(content, dict) else content


@click.command("generate", short_help="Let a language model answer a prompt.")
@click.argument("model")
@click.option("--prompt", metavar="TEXT", help="What to answer or continue; '-' reads it from standard input.")
@click.option("--system", metavar="TEXT", help="A system message, which goes before the prompt.")
@click.option("--messages", type=_FILE, help="A chat to answer: a JSON list of objects with a role and a content.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")
@click.option("--max-tokens", type=COUNT, default=256, show_default=True, metavar="N")
@click.option(
    "--temperature",
    type=Number(min=0),
    default=0.0,
    help="How freely to draw tokens. The default, 0, takes the likeliest one.",
)
@click.option("--top-k", type=COUNT, metavar="N", help="Draw from the N likeliest tokens.")
@click.option(
    "--top-p",
    type=Number(0, 1, min_open=True),
    help="Draw from the likeliest tokens whose probabilities add up to this.",
)
@click.option("--seed", type=click.IntRange(min=0), metavar="N", help="Makes the draws repeat.")
@click.option("--adapter", metavar="FILE", help="A LoRA adapter: a .safetensors file, or a folder of PEFT.")
@click.option(
    "--tokenizer",
    metavar="FILE",
    help="The model's tokenizer.json. By default the one in its folder or a folder above.",
)
def command(
    model: str,
    prompt: str | None,
    system: str | None,
    messages: Path | None,
    adapter: str | None,
    tokenizer: str | None,
    **options: Any,
) -> None:
    """Print what the language model MODEL answers, as it is made.

    \b
    Example:
      unfreeze generate smollm2/model.onnx --prompt 'What is the capital of France?'
    """
    if (prompt is None) == (messages is None):
        raise click.UsageError("expected either --prompt or --messages")
    if options["raw"] and (system is not None or messages):
        raise click.UsageError("--raw continues a --prompt; leave out --system and --messages")
    if not options["temperature"] and (options["top_k"] or options["top_p"]):
        raise click.UsageError("--top-k and --top-p need a --temperature above 0")
    text: Any = _messages(messages) if messages else sys.stdin.read() if prompt == "-" else prompt
    from unfreeze import language
    from unfreeze.language.vocabulary import checked_chat

    if messages:
        checked_chat(text)
    if system is not None:
        text = [{"role": "system", "content": system}, *(text if messages else [{"role": "user", "content": text}])]
    with status(f"Loading {Path(model).name}"):
        pieces = language.load(model, adapter=adapter, tokenizer=tokenizer).stream(text, **options)
        first = next(pieces, "")
    for piece in itertools.chain([first], pieces):
        click.echo("\t".join(map(printable_lines, piece.split("\t"))), nl=False)
    click.echo()
