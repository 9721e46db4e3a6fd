"""Reverse-mode differentiation as a transform from graph to graph."""

from unfreeze.autodiff import control_flow as control_flow  # registers its rules
