import numpy as np

from tests.nd4j.cases import case

case("split_string", [np.array("a, b, c", object), np.array(", ", object)], np.array(["a", "b", "c"], object))
