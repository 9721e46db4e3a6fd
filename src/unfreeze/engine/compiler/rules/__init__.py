"""How ops become lowered values. Importing a file registers its rules."""

from unfreeze.engine.compiler.rules import contractions, decoding, elementwise, movement, reductions, scatters, windows
from unfreeze.engine.compiler.rules.registry import RULES, rule

__all__ = ["RULES", "contractions", "decoding", "elementwise", "movement", "reductions", "rule", "scatters", "windows"]
