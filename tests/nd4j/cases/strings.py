import numpy as np

from nd4j_cases import case

case("split_string", [np.array("a, b, c", object), np.array(", ", object)], np.array(["a", "b", "c"], object))
