"""What the compiler works on: values, then groups of them, then loops."""
