"""Ops on pictures, and on boxes in them."""
