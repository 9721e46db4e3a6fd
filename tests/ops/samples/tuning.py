from tests.ops.samples import f32, floats, sample
from unfreeze.ops.nn.tuning import dropout_site, low_rank_branch, low_rank_update, noise_site, running_statistic

sample(
    low_rank_update,
    lambda weight, left, right, scale: f32(weight + scale * left @ right),
    floats(3, 4),
    floats(3, 2),
    floats(2, 4),
    scale=0.5,
)
sample(dropout_site, lambda x, rate: x, floats(3, 4), f32(0.5))
sample(noise_site, lambda x, stddev: x, floats(3, 4), stddev=0.5)
sample(running_statistic, lambda x: x, floats(3), smooth=False)
sample(
    low_rank_branch,
    lambda result, x, left, right, scale: f32(result + scale * x @ left @ right),
    floats(5, 4),
    floats(5, 3),
    floats(3, 2),
    floats(2, 4),
    scale=0.5,
)
