"""The CPU back end: LLVM code generation, the matrix kernel, the thread pool and the driver."""
