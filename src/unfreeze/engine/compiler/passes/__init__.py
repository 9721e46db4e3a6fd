"""The passes, which each back end lists in the order that it wants."""
