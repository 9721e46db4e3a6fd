"""The rules for layers, with a file for each family. `rules.py` imports them all."""
