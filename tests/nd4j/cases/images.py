import colorsys

import numpy as np

from tests.nd4j.cases import case
from tests.ops.samples import f32, floats
from tests.ops.samples.vision import KERNELS, by_pixel, filtered, in_hsv


def row(*values):
    return f32(values).reshape(1, 1, -1, 1)


x, wide = row(1, 3, 9), np.array([1, 6])
case("resize_bilinear", [x], row(1, 2, 3, 6, 9, 9), i_args=[1, 6])
case("resize_bilinear", [x[0].astype(np.int32), wide], row(1, 1.5, 2.5, 4.5, 7.5, 9)[0], b_args=[False, True])
case("resize_nearest_neighbor", [x], row(1, 3, 3, 9, 9), i_args=[1, 5], b_args=[True])
case("resize_nearest_neighbor", [x], row(1, 9), i_args=[1, 2], b_args=[False, True])
case("resize_bicubic", [x, wide], row(1, 1.4375, 3, 6.1875, 9, 9.5625))
case("resize_area", [x], row(2.5 / 1.5, 7), i_args=[1, 2])
case("resize_area", [x], row(2, 9), i_args=[1, 2], b_args=[True])
case("resize_images", [x, wide], row(1, 1, 3, 3, 9, 9), i_args=[1])
case("image_resize", [x, wide], row(1, 1.5, 2.5, 4.5, 7.5, 9))
expected = row(*filtered(x.ravel(), 2, KERNELS["lanczos3"]))
case("image_resize", [x, np.array([1, 2])], expected, i_args=[5], b_args=[False, True])
case("image_resize", [x, np.array([2, 1])], x.repeat(2, 1).repeat(2, 2), i_args=[1], b_args=[True])
inputs = [x, f32([[0, 0.25, 0, 1.25]]), np.array([0]), np.array([1, 3])]
case("crop_and_resize", inputs, row(2, 6, 7), i_args=[0], t_args=[7])
case("crop_and_resize", inputs, row(3, 9, 0), i_args=[1])

x = floats(2, 2, 2, 3, low=0, high=1)
case("rgb_to_hsv", [x], by_pixel(colorsys.rgb_to_hsv, x))
case("hsv_to_rgb", [x.T], by_pixel(colorsys.hsv_to_rgb, x).T, i_args=[0])
case("rgb_to_grs", [x], x @ f32([[0.2989], [0.587], [0.114]]))
# Both spaces scale how far blue and red are from the luma, and YIQ then turns by 33 degrees.
luma = x @ f32([0.299, 0.587, 0.114])
u, v, angle = 0.49211 * (x[..., 2] - luma), 0.877283 * (x[..., 0] - luma), np.radians(33)
yuv = np.stack([luma, u, v], -1)
yiq = f32(np.stack([luma, v * np.cos(angle) - u * np.sin(angle), v * np.sin(angle) + u * np.cos(angle)], -1))
for space, converted in (("yuv", yuv), ("yiq", yiq)):  # the standards give four or five digits
    case(f"rgb_to_{space}", [x], converted, tolerance=3e-4)
    case(f"{space}_to_rgb", [converted], x, tolerance=3e-4)
case("adjust_contrast", [x], 2 * x - x.mean((0, 1, 2)), t_args=[2])
case("adjust_contrast_v2", [x, f32(2)], 2 * x - x.mean((1, 2), keepdims=True))
case("adjust_hue", [x], in_hsv(lambda h, s, v: ((h + 0.4) % 1, s, v), x), t_args=[0.4])
case("adjust_saturation", [x, f32([0.5])], in_hsv(lambda h, s, v: (h, s / 2, v), x))

black, frame = np.zeros((1, 3, 3, 3), np.float32), f32([[1, 1, 1], [1, 0, 1], [1, 1, 1]])[None, :, :, None]
case("draw_bounding_boxes", [black, f32([[[0, 0, 1, 1]]]), f32([[2, 3]])], frame * f32([2, 3, 1]))
case("draw_bounding_boxes", [black, f32([[[0, 0, 1, 1]]]), floats(0, 4)], frame * f32([1, 1, 0]))

boxes, scores = f32([[0, 0, 1, 1], [0, 0.25, 1, 1.25], [5, 5, 6, 6]]), f32([0.8, 0.9, 0.5])
case("non_max_suppression", [boxes, scores], np.int32([1, 2]), i_args=[3])
case("non_max_suppression_v3", [boxes, scores, np.int32(3), f32(0.7), f32(0.6)], np.int32([1, 0]))
overlaps = f32([[1, 0, 0], [0, 1, 0], [0, 0.4, 1]])
case("non_max_suppression_overlaps", [overlaps, scores], np.int32([1, 0]), i_args=[3], t_args=[0.3, 0])
