"""How each of our ops is spelled in ONNX, by family. Importing the package fills the table of rules."""

from unfreeze.formats.onnx.export import (  # noqa: F401
    complex_numbers,
    elementwise,
    flow,
    linear_algebra,
    lists,
    networks,
    quantized,
    recurrent,
    reductions,
    special,
    structure,
)
