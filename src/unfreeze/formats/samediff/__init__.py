"""SameDiff: the ND4J kernels by name, with their positional arguments."""
