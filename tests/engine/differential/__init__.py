"""Differential testing on random graphs.

`graphs` makes them from `moves`, `comparisons` runs each in several ways, and `oracle` judges the numbers.
tests/engine/test_random_graphs.py is the quick run, and tools/random_graphs.py the long one.
"""
