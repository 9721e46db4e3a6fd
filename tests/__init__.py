"""The folders mirror those of the source. `project` tests the manual and the package, and `support` is shared."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
