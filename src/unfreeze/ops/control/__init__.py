"""Branches, loops, lists and checks."""
