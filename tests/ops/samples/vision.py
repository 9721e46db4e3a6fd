import colorsys
import itertools

import numpy as np
import scipy.ndimage

from tests.ops.samples import f32, floats, integers, sample
from unfreeze import ops


def stamp(x, weight, starts, lengths, strides=1, dilations=1, groups=1):
    """A transposed convolution, one tap of one pixel at a time."""
    result = np.zeros((len(x), groups, weight.shape[1], *lengths))
    for channel, *place in np.ndindex(x.shape[1:]):
        for tap in np.ndindex(weight.shape[2:]):
            target = np.multiply(place, strides) + np.multiply(tap, dilations) - starts
            if ((target >= 0) & (target < lengths)).all():
                product = np.outer(x[:, channel, *place], weight[channel, :, *tap])
                result[:, channel * groups // len(weight), :, *target] += product
    return f32(result.reshape(len(x), -1, *lengths))


x, weight, bias = floats(2, 4, 3, 2), floats(4, 3, 3, 2), floats(6)
options = {"strides": 2, "dilations": (1, 2), "groups": 2}
expected = stamp(x, weight, (1, 0), (7, 4), **options) + bias[:, None, None]
sample(ops.conv_transpose, expected, x, weight, bias, padding=((1, 0), (0, 1)), output_padding=(1, 0), **options)
x, weight = floats(2, 2, 3), floats(2, 3, 3)
sample(ops.conv_transpose, stamp(x, weight, 1, (6,), 2), x, weight, strides=2, padding="same_lower")
sample(ops.conv_transpose, stamp(x, weight, 0, (10,), 3), x, weight, None, (10,), strides=3, padding="same")
sample(ops.conv_transpose, stamp(x, weight, 1, (5,), 2), x, weight, None, np.array([5]), strides=2, padding="same")

line = f32([[[1, 5, 2, 8, 3]]])
sample(ops.dilate, f32([[[5.5, 8.5, 8]]]), line, f32([[0, -1, 0.5]]), strides=2, padding="same")
sample(ops.im2col, f32([[[[7, 5, 8], [1, 2, 3]]]]), line, window=2, strides=2, padding=1, fill=7)
sample(ops.col2im, f32([[[1, 6, 8, 6]]]), f32([[[[1, 2, 3], [4, 5, 6]]]]), (4,))
image = floats(2, 3, 4, 6)
blocks = image.reshape(2, 3, 2, 2, 2, 3).transpose(0, 1, 2, 4, 3, 5).reshape(2, 3, 2, 2, 6)
sample(ops.lp_pool, np.linalg.norm(blocks, 3, -1), image, window=(2, 3), p=3)
sample(ops.lp_pool, f32([[[0, 5e30]]]), f32([[[0, 0, 3e30, -4e30]]]), window=2, smooth=False)
rows, columns = np.divmod(blocks.argmax(-1), 3)
positions = (rows + np.array([[0], [2]])) * 6 + columns + np.array([0, 3])
sample(ops.max_pool_with_indices, (blocks.max(-1), positions), image, window=(2, 3))
odd = f32([[[-np.inf, 4, 4, 1, np.nan]]])
expected = (f32([[[-np.inf, 4, np.nan]]]), np.array([[[0, 1, 4]]]))
sample(ops.max_pool_with_indices, expected, odd, window=2, padding=1, smooth=False)
sample(ops.max_unpool, np.where(np.isin(image, blocks.max(-1)), image, 0), blocks.max(-1), positions, (4, 6))
sample(ops.max_unpool, f32([[[0, 5, 0, 8]]]), f32([[[5, 5, 8]]]), np.array([[[1, 1, 3]]]), (4,))


def filtered(x, length, kernel):
    """Antialiased resizing of the last axis by a whole matrix, with nothing outside the image."""
    step = x.shape[-1] / length
    weights = kernel(abs(np.arange(x.shape[-1])[:, None] + 0.5 - (np.arange(length) + 0.5) * step) / max(step, 1))
    return f32(x @ (weights / weights.sum(0)))


def spline(near, far):
    return lambda d: np.select([d < 1, d < 2], [np.polyval(near, d), np.polyval(far, d)])


KERNELS = {
    "lanczos3": lambda d: np.sinc(d) * np.sinc(d / 3) * (d < 3),
    "gaussian": lambda d: np.exp(-d * d / 0.5) * (d < 1.5),
    "mitchell": spline(np.array([21, -36, 0, 16]) / 18, np.array([-7, 36, -60, 32]) / 18),
    "cubic": spline([1.25, -2.25, 0, 1], [-0.75, 3.75, -6, 3]),
}
x = floats(2, 2, 9)
for (method, kernel), length in zip(KERNELS.items(), (4, 9, 11, 5), strict=True):
    sample(ops.resize, filtered(x, length, kernel), x, (length,), method=method, antialias=True, exclude_outside=True)
zoomed = scipy.ndimage.zoom(image, (1, 1, 1.5, 0.5), order=1, mode="nearest", grid_mode=True)
sample(ops.resize, zoomed, image, scale=(1.5, 0.5))
zoomed = scipy.ndimage.zoom(image, (1, 1, 7 / 4, 4 / 6), order=1)
sample(ops.resize, zoomed, image, np.array([7, 4]), coordinates="align_corners")
sample(ops.resize, image.reshape(2, 3, 2, 2, 3, 2).mean((3, 5)), image, (2, 9), method="area", aspect="not_larger")
sample(ops.resize, f32([[[2.8, 4.8]]]), line, (2,), method="area")
sample(ops.resize, f32([[[1, 3]]]), line, scale=0.5, coordinates="align_corners")
counts = integers(2, 3)
sample(ops.resize, counts.repeat(2, 1), counts, None, f32([2]), axes=1, method="nearest")
sample(ops.resize, f32([[[3.5, 6.5, 9]]]), line, (3,), None, (0.375, 1.275), fill=9)

x, grid = floats(2, 2, 3, 4), floats(2, 2, 3, 2, low=-1.6, high=1.6)
for padding, mode, corners in [("zeros", "grid-constant", False), ("reflection", "mirror", True)]:
    shares, extents = (grid[..., ::-1].astype(float) + 1) / 2, np.array([3, 4])
    places = np.moveaxis(shares * (extents - 1) if corners else shares * extents - 0.5, -1, 1)
    planes = [[scipy.ndimage.map_coordinates(plane, places[n], order=1, mode=mode) for plane in x[n]] for n in (0, 1)]
    sample(ops.grid_sample, f32(planes), x, grid, padding=padding, align_corners=corners)
sample(ops.grid_sample, f32([[[1, 8, 3]]]), line, f32([[[-3], [0.3], [9]]]), method="nearest", padding="border")
expected = f32([[[KERNELS["cubic"](abs(np.arange(5) - 1.75)) @ line[0, 0]]]])
sample(ops.grid_sample, expected, line, f32([[[-0.1]]]), method="cubic")
theta = floats(2, 2, 3)
points = np.stack([*np.meshgrid([-2 / 3, 0, 2 / 3], [-0.5, 0.5]), np.ones((2, 3))], -1)
sample(ops.affine_grid, f32(np.einsum("nij,hwj->nhwi", theta, points)), theta, (2, 3))

# Bilinear sampling reproduces a ramp exactly.
ramp = f32(np.add.outer([0, 100], np.add.outer(10 * np.arange(5), np.arange(5))))[:, None]
boxes, images = f32([[0.1, 0.2, 0.6, 0.9], [0.8, 0.3, 1.2, 0.1]]), np.array([1, 0])
expected = f32([[[[104.8, 107.6], [124.8, 127.6]]], [[[33.2, 32.4], [-1, -1]]]])
sample(ops.crop_and_resize, expected, ramp, boxes, images, (2, 2), fill=-1)
boxes = f32([[1.2, 2.3, 7.6, 5.3], [2.2, 1.5, 3.4, 7.7]])
sample(ops.roi_align, f32([[[[114.9, 116.5]]], [[[18.75, 19.05]]]]), ramp, boxes, images, (1, 2), spatial_scale=0.5)
options = {"samples": 1, "reduction": "max", "half_pixel": False}
sample(ops.roi_align, f32([[[[0.8 * 0.7 * 21]]]]), ramp, f32([[0.2, 1, 2.2, 3.6]]), images[1:], (1, 1), **options)


def by_pixel(function, x):
    return f32(np.apply_along_axis(lambda pixel: function(*pixel.tolist()), -1, x))


def in_hsv(change, x):
    return by_pixel(lambda *rgb: colorsys.hsv_to_rgb(*change(*colorsys.rgb_to_hsv(*rgb))), x)


x = floats(2, 3, 2, 3, low=0.05, high=1)
sample(ops.convert_color, by_pixel(colorsys.rgb_to_hsv, x), x, "rgb", "hsv")
sample(ops.convert_color, by_pixel(colorsys.hsv_to_rgb, x).T, x.T.copy(), "hsv", "rgb", axis=0)
sample(ops.convert_color, f32([[0, 0, 0], [0, 0, 0.5]]), f32([[0], [0.5]]), "gray", "hsv", smooth=False)
sample(ops.adjust_contrast, 3 * x - 2 * x.mean((1, 2), keepdims=True), x, f32(3))
sample(ops.adjust_hue, in_hsv(lambda h, s, v: ((h - 0.3) % 1, s, v), x), x, f32(-0.3))
sample(ops.adjust_saturation, in_hsv(lambda h, s, v: (h, min(s * 1.5, 1), v), x), x, f32(1.5))

# The first two boxes overlap by 0.6, and the third has its corners the other way round.
boxes, scores = f32([[0, 0, 1, 1], [0, 0.25, 1, 1.25], [6, 6, 5, 5], [8, 8, 9, 9]]), f32([0.8, 0.9, 0.5, 0.1])
suppress = ops.non_max_suppression
sample(suppress, (np.array([1, 2]), f32([0.9, 0.5])), boxes, scores, None, 0.5, 0.1, smooth=False)
expected = (np.array([1, 2, 0]), f32([0.9, 0.5, 0.8 * np.exp(-0.72)]))
sample(suppress, expected, boxes, scores, 3, 1.0, None, 0.25, smooth=False)
expected = (np.array([[0, 0, 1], [0, 0, 2], [0, 1, 3], [0, 1, 2]]), f32([0.9, 0.5, -0.1, -0.5]))
centred = f32([[[0, 0, 2, 2], [0, 0.5, 2, 2], [6, 6, 1, 1], [8, 8, 1, 1]]])
sample(suppress, expected, centred, f32([[scores, -scores]]), 2, box_format="center", smooth=False)
sample(suppress, (np.zeros(0, np.int64), f32([])), floats(0, 4), floats(0), smooth=False)

x, colors = floats(2, 5, 5, 1), floats(2, 4)
outlined = x.copy()
for number, (row, column) in itertools.product((0, 1), np.ndindex(5, 5)):
    if max(abs(row - 1 - number * 2), abs(column - 1 - number * 2)) == 1 + number:
        outlined[:, row, column] = colors[number, 0]
sample(ops.draw_bounding_boxes, outlined, x, f32([[[0.1, 0.1, 0.6, 0.6], [0.3, 0.3, 1.3, 1.3]]] * 2), colors)
