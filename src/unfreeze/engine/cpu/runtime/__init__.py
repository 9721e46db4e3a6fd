"""Loads blueprints and runs them. Nothing here lowers or writes kernels."""
