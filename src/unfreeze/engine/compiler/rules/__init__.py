"""How ops become lowered values. Importing a file registers its rules."""

from unfreeze.engine.compiler.rules import elementwise, movement, products, reductions, scatters, windows, winograd
from unfreeze.engine.compiler.rules.registry import RULES, rule

__all__ = ["RULES", "elementwise", "movement", "products", "reductions", "rule", "scatters", "windows", "winograd"]
