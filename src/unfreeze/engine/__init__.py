"""Runs programs: op by op with NumPy, or compiled to machine code."""
