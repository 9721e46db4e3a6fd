"""Ops that read, write or order elements by their positions."""
