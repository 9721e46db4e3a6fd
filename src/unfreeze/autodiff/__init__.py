"""Reverse-mode differentiation as a transform from graph to graph."""
