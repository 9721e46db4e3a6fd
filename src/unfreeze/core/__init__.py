"""Dtypes, symbolic sizes, the graph's data structure and what an op is."""
