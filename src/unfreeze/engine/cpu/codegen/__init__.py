"""From groups of values to LLVM text."""
