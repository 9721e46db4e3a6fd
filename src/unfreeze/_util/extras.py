"""Optional dependencies, which load on first use."""

import importlib
from typing import Any

from unfreeze._util.errors import MissingExtraError


def import_extra(module: str, extra: str, purpose: str, failure: type[MissingExtraError] = MissingExtraError) -> Any:
    """`purpose` starts the message, as in "reading images"."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package, remedy = module.partition(".")[0], f"pip install 'unfreeze[{extra}]'"
        if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] == package:
            raise failure(f"{purpose} needs {package}: {remedy}") from None
        raise failure(
            f"{purpose} needs {package}, which is installed but does not load ({error}); uninstall it, then {remedy}"
        ) from error
