"""From a program to loops, for any back end: the `ir`, the `rules` that lower ops to it, and the `passes` over it."""

from unfreeze.engine.compiler.ir import values as values
