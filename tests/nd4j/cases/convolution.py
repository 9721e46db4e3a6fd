import numpy as np

from tests.nd4j.cases import case, finite_differences
from tests.ops.samples import f32, floats
from tests.ops.samples.vision import stamp


def patches(x, window, strides=1, pads=None, dilation=1, fill=0):
    """The windows of a channels-last tensor, as `(batch, *places, *window, channels)`."""
    x = np.pad(x, [(0, 0), *(pads or [(0, 0)] * len(window)), (0, 0)], constant_values=fill)
    reach = (np.array(window) - 1) * dilation + 1
    places = (x.shape[1:-1] - reach) // strides + 1
    result = np.zeros((len(x), *places, *window, x.shape[-1]), x.dtype)
    for place in np.ndindex(*places):
        result[:, *place] = x[
            :, *(slice(p * strides, p * strides + r, dilation) for p, r in zip(place, reach, strict=True))
        ]
    return result


def correlate(x, weight, bias=0, **geometry):
    return np.tensordot(patches(x, weight.shape[:-2], **geometry), weight, weight.ndim - 1) + bias


def first(x):
    return np.moveaxis(x, -1, 1)


def last(x):
    return np.moveaxis(x, 1, -1)


def with_gradient(name, judge, inputs, i_args, gradient_args=None):
    result = f32(judge(*inputs))
    case(name, inputs, result, i_args=i_args)
    g = floats(*result.shape)
    case(f"{name}_bp", [*inputs, g], finite_differences(judge, inputs, g), i_args=gradient_args or i_args)


with_gradient(
    "conv1d",
    lambda x, w, b: first(correlate(last(x), w, b, pads=[(2, 0)], dilation=2)),
    [floats(2, 2, 5), floats(2, 2, 3), floats(3)],
    [2, 1, 0, 2, 2],
)
with_gradient(
    "conv2d",
    lambda x, w, b: correlate(x, np.moveaxis(w, 0, -1), b, strides=2, pads=[(0, 1), (0, 1)]),
    [floats(2, 4, 3, 2), floats(3, 3, 2, 2), floats(1, 3)],
    [3, 2, 2, 2, 0, 0, 1, 1, 1, 1, 2],
)
with_gradient(
    "conv3dnew",
    lambda x, w: first(correlate(last(x), w.transpose(2, 3, 4, 1, 0), pads=[(0, 0), (1, 1), (0, 0)])),
    [floats(2, 2, 2, 2, 3), floats(3, 2, 1, 2, 2)],
    [1, 2, 2, 1, 1, 1, 0, 1, 0, 1, 1, 1, 0, 0, 1],
)


def spread(x, weight):
    """A transposed convolution whose windows tile the result."""
    count = x.ndim - 2
    tiles = np.tensordot(x, np.moveaxis(weight, -1, 0), 1)
    order = [axis for pair in zip(range(1, count + 1), range(count + 1, 2 * count + 1), strict=True) for axis in pair]
    return tiles.transpose(0, *order, -1).reshape(len(x), *np.multiply(x.shape[1:-1], weight.shape[:-2]), -1)


with_gradient(
    "deconv2d",
    lambda x, w, b: spread(x, w) + b,
    [floats(2, 2, 2, 2), floats(2, 3, 3, 2), floats(3)],
    [2, 3, 2, 3, 0, 0, 1, 1, 1, 1],
)
with_gradient(
    "deconv3d",
    lambda x, w: first(spread(last(x), w)),
    [floats(2, 2, 2, 1, 2), floats(1, 2, 2, 3, 2)],
    [1, 2, 2, 1, 2, 2, 0, 0, 0, 1, 1, 1, 0],
)
g, weight = floats(2, 3, 2, 2), floats(3, 3, 2, 3)
expected = stamp(g, weight.transpose(3, 2, 0, 1), (1, 0), (3, 4), 2)
case("deconv2d_tf", [np.array([2, 3, 4, 2]), weight, last(g)], last(expected), i_args=[-1, -1, 2, 2, 0, 0, 1, 1, 1, 1])
expected = stamp(g, weight.transpose(3, 2, 0, 1), 0, (5, 6), 2)
case("conv2d_input_bp", [np.array([2, 2, 5, 6]), weight, g], expected, i_args=[3, 3, 2, 2, 0, 0, 1, 1, 0])


def depthwise(x, weight, bias=0):
    result = np.einsum("nhwijc,ijcm->nhwcm", patches(x, (2, 2)), weight)
    return result.reshape(*result.shape[:3], -1) + bias


def separable(x, depth, point, bias):
    return depthwise(x, depth) @ point[0, 0] + bias


x, depth, point, bias, g = floats(2, 3, 3, 2), floats(2, 2, 2, 3), floats(1, 1, 6, 2), floats(6), floats(2, 2, 2, 2)
plain = [2, 2, 1, 1, 0, 0, 1, 1, 0]
with_gradient("depthwise_conv2d", depthwise, [x, depth, bias], [*plain, 1])
case("sconv2d", [x, depth, bias], depthwise(x, depth, bias), i_args=[*plain, 1])
weights = [depth, point, floats(2)]
case("sconv2d", [x, *weights], separable(x, *weights), i_args=[*plain, 1])
case("sconv2d_bp", [x, g, *weights], finite_differences(separable, [x, *weights], g), i_args=[*plain, 1])
case("pointwise_conv2d", [x, depth[:1, :1]], x @ depth[0, 0], i_args=[1])

padded = {"pads": [(0, 1), (0, 1)], "window": (2, 2)}
same = [2, 2, 1, 1, 0, 0, 1, 1, 1]
with_gradient("maxpool2d", lambda x: patches(x, **padded, fill=-np.inf).max((3, 4)), [x], [*same, 0, 1])
with_gradient("avgpool2d", lambda x: np.nanmean(patches(x, **padded, fill=np.nan), (3, 4)), [x], [*same, 0, 1])
case("avgpool2d", [first(x)], first(patches(x, **padded).mean((3, 4))), i_args=[*same, 1])
with_gradient("pnormpool2d", lambda x: np.cbrt((abs(patches(x, (2, 2))) ** 3).sum((3, 4))), [x], [*plain, 3, 1])
volume, cube = floats(2, 2, 3, 2, 2), [1, 2, 2, 1, 1, 1, 0, 0, 0, 1, 1, 1, 0, 0]
with_gradient("maxpool3dnew", lambda x: patches(x, (1, 2, 2)).max((4, 5, 6)), [volume], [*cube, 1])
with_gradient("avgpool3dnew", lambda x: first(patches(last(x), (1, 2, 2)).mean((4, 5, 6))), [volume], cube)
largest = patches(x, (2, 2)).max((3, 4))
for layout, flag in ((first, 0), (np.asarray, 1)):
    places = np.array([np.flatnonzero(layout(x) == value)[0] % 18 for value in largest.flat]).reshape(largest.shape)
    case("max_pool_with_argmax", [layout(x)], (layout(largest), layout(places)), i_args=[*plain, 0, flag])

with_gradient("im2col", lambda x: patches(last(x), **padded).transpose(0, 5, 3, 4, 1, 2), [first(x)], same)
case("col2im", [np.ones((1, 1, 2, 2, 1, 2), np.float32)], f32([[[[1, 2, 1]] * 2]]), i_args=[1, 1, 0, 0, 2, 3, 1, 1])
case("extract_image_patches", [x], patches(x, **padded).reshape(2, 3, 3, 8), i_args=[2, 2, 1, 1, 1, 1, 1])
expected = (patches(x, (2, 2), dilation=2) + depth[..., 0]).max((3, 4))
case("dilation2d", [x, depth[..., 0]], expected, i_args=[0, 1, 2, 2, 1, 1, 1, 1, 1])
case("dilation2d", [x, depth[..., 0], np.array([1, 2, 2, 1]), np.ones(4, int)], expected, i_args=[0])
with_gradient("upsampling2d", lambda x: x.repeat(2, 1).repeat(3, 2), [x], [2, 3], [0])
with_gradient("upsampling3d", lambda x: x.repeat(2, 2).repeat(3, 4), [volume], [2, 1, 3, 1], [1])
