import numpy as np

from tests.ops.samples import f32, floats, sample
from unfreeze.ops.images.image_files import decode_image
from unfreeze.ops.nn.losses import nll_loss
from unfreeze.ops.nn.normalization import moving_average
from unfreeze.ops.quantized.masters import master_levels, nearest_level, stretched_scale, trained
from unfreeze.ops.quantized.packed_blocks import decode_blocks
from unfreeze.ops.quantized.quantization import (
    accumulator,
    dequantize,
    dynamic_quantize,
    quantize,
    straight_through,
    unpack_fields,
)

u8, i8 = np.uint8, np.int8

sample(
    quantize,
    (u8([[0, 1], [5, 255]]), f32([[-0.5, 1.5], [5.25, 255.5]])),
    f32([[-9, 1], [9, 9999]]),
    f32([2, 4]),
    u8([1, 3]),
    dtype="uint8",
    axis=0,
    smooth=False,
)
sample(dynamic_quantize, (u8([0, 55, 255]), f32(2), u8(50), f32([0, 55.25, 255])), f32([-100, 10.5, 410]), smooth=False)
sample(dequantize, np.float64([[0, 2, 3]]), i8([[1, 2, 3]]), f32([[2, 3]]), i8([[1, 2]]), dtype="float64", block_size=2)
sample(accumulator, np.int32([-7, -(2**31)]), np.float64([-7, 2**31]), smooth=False)
sample(straight_through, f32([1, 4]), u8([1, 4]), f32([1.2, 3.9]), smooth=False)
sample(decode_blocks, f32(np.arange(32) * 2), u8([0, 0x40, *range(32)]), format="q8_0", shape=(32,))
sample(decode_image, u8([[[3, 2, 1], [6, 5, 4]]]), u8(list(b"P6 2 1 255 \1\2\3\4\5\6")), pixel_format="BGR")
sample(decode_image, np.zeros((0, 0, 3), u8), u8([1, 2, 3]))
sample(moving_average, lambda old, new, momentum: f32(0.75 * old + 0.25 * new), floats(3), floats(3), momentum=0.75)
sample(nll_loss, f32(-11 / 4), f32([[1, 2], [5, 4], [9, 9]]), np.int64([1, 0, 7]), f32([1, 3]), ignore_index=7)
sample(
    unpack_fields,
    lambda x, bits, rows, columns: np.uint8([[1, 2, 3], [15, 0, 10]]),
    np.uint8([[0x21, 0x43], [0x0F, 0x5A]]),
    bits=4,
    rows=2,
    columns=3,
)
sample(trained, lambda original, value: value, u8([1, 2]), f32([0.5, 3]))
sample(nearest_level, f32([-2, 2, 3]), f32([-9, 0.7, 1.3]), f32(0.5), f32(1), low=-2, high=3, smooth=False)
sample(
    master_levels,
    f32([[0, 3], [2, 1]]),
    f32([[-5, 2.2], [3.9, 0]]),
    f32([1, 4]),
    u8([1, 1]),
    low=0,
    high=7,
    axis=0,
    smooth=False,
)
sample(stretched_scale, lambda x, s, reach: s * np.exp(x / abs(s) / reach), f32([0.1, -0.2]), f32([0.5, -2]), reach=7.5)
