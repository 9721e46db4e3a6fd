"""Questions about a model as a whole: what it holds, whether it equals another, and how fast it runs."""

from unfreeze.analysis.comparison import Comparison, compare
from unfreeze.analysis.difference import Difference
from unfreeze.analysis.layer_errors import LayerError
from unfreeze.analysis.overview import Overview, TensorInfo, inspect
from unfreeze.analysis.samples import sample_feeds
from unfreeze.analysis.timing import Latency, benchmark

__all__ = [
    "Comparison",
    "Difference",
    "Latency",
    "LayerError",
    "Overview",
    "TensorInfo",
    "benchmark",
    "compare",
    "inspect",
    "sample_feeds",
]
