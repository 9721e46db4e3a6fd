"""The tokenizers library, in any of its releases."""

import json
from typing import Any

from unfreeze._util.extras import import_extra


def encoder_for(settings: dict[str, Any]) -> Any:
    """`settings` is the content of a tokenizer.json."""
    encoder = import_extra("tokenizers", "text", "tokenizing texts").Tokenizer.from_str(json.dumps(settings))
    return encoder.compile() if hasattr(encoder, "compile") else encoder  # from tokenizers 1.0 on
