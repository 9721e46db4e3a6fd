"""Complex numbers.

They may appear between the real inputs and outputs of a differentiated graph. As in JAX, the cotangent of `x + iy` is
`dL/dx - i dL/dy`, so the gradient rule of a holomorphic function is the same as on the reals.
"""

from __future__ import annotations

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import dtypes
from unfreeze.core.dtypes import DType
from unfreeze.core.op import composite, primitive
from unfreeze.core.schema import Complex, Float, Number, Tensor
from unfreeze.core.types import TensorType
from unfreeze.ops._rules import broadcast
from unfreeze.ops.shapes.creation import cast, identity, zeros_like

__all__ = ["complex", "conj", "imag", "real"]


def is_complex(x: Tensor) -> bool:
    return dtypes.kind(x.dtype) == "c"


def real_dtype(dtype: DType) -> DType:
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def real_type(x: TensorType) -> TensorType:
    return TensorType(real_dtype(x.dtype), x.shape)


def _complex_type(real: TensorType, imag: TensorType) -> TensorType:
    if dtypes.is_narrow_float(real.dtype):
        raise OpError(f"expected float32 or float64 parts, got {real.dtype}; use ops.cast")
    return TensorType(np.dtype(f"c{real.dtype.itemsize * 2}"), broadcast(real, imag).shape)


@primitive(_complex_type, lambda g, out, x, y: (real(g), -imag(g)), broadcasts=True)
def complex(real: Float, imag: Float) -> Tensor:
    """The complex numbers with these parts."""
    result = np.empty(np.broadcast_shapes(real.shape, imag.shape), f"c{real.itemsize * 2}")
    result.real, result.imag = real, imag  # `real + 1j * imag` would turn an infinity into NaN
    return result


@composite()
def real(x: Number) -> Tensor:
    """The real part."""
    return cast(x, real_dtype(x.dtype))


@primitive(real_type, lambda g, out, x: complex(zeros_like(g), -g))
def imag_of_complex(x: Complex) -> Tensor:
    """The imaginary part of a complex number."""
    return x.imag


@composite()
def imag(x: Number) -> Tensor:
    """The imaginary part; zeros for real numbers."""
    return imag_of_complex(x) if is_complex(x) else zeros_like(x)


@composite()
def conj(x: Number) -> Tensor:
    """The complex conjugate; real numbers stay as they are."""
    return complex(real(x), -imag(x)) if is_complex(x) else identity(x)
