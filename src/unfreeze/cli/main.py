"""Finds the subcommand, and turns failures into a message and an exit status."""

import importlib
import io
import os
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

import click

from unfreeze._util.errors import UnfreezeError
from unfreeze._version import __version__
from unfreeze.cli.output import note, printable_lines

_COMMANDS = (
    "inspect",
    "run",
    "generate",
    "finetune",
    "quantize",
    "grad",
    "explain",
    "convert",
    "compare",
    "bench",
    "ops",
)
_INTERRUPTED, _PIPE_CLOSED = 130, 141
"""What a shell reports for SIGINT and SIGPIPE."""


def _cause(error: Exception) -> str:
    if isinstance(error, UnfreezeError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"out of memory{f' ({error})' if str(error) else ''}; try a smaller batch or smaller sizes"
    if isinstance(error, OSError):
        return f"{f'{error.filename!r}: ' if error.filename else ''}{error.strerror or error}"
    place = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"{type(error).__name__}: {error} ({Path(place.filename).name}:{place.lineno})\n"
        "This is a bug in unfreeze. To report it, run again with UNFREEZE_TRACEBACK=1."
    )


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    note(f"Warning: {' '.join(str(message).split())}")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"unfreeze.cli.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except (click.exceptions.Exit, click.Abort, click.exceptions.NoArgsIsHelpError):
            raise
        except click.UsageError as error:
            raise click.UsageError(printable_lines(error.format_message()), error.ctx) from error
        except click.ClickException as error:
            raise click.ClickException(printable_lines(error.format_message())) from error
        except KeyboardInterrupt:
            note("Interrupted.")
            ctx.exit(_INTERRUPTED)
        except BrokenPipeError:
            # Python flushes stdout once more on its way out.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(_PIPE_CLOSED)
        except Exception as error:
            if os.environ.get("UNFREEZE_TRACEBACK"):
                raise
            raise click.ClickException(printable_lines(_cause(error))) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="unfreeze")
def main() -> None:
    """Run, differentiate, convert and fine-tune a model from its ONNX, TensorFlow, TFLite, Keras or SameDiff file.

    A MODEL is a path, or hf://owner/repo/file for a file on the Hugging Face Hub.

    \b
    Example:
      unfreeze inspect hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
    """
