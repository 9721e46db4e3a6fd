import numpy as np

from tests.ops.samples import f32, sample
from unfreeze import ops


def text(items):
    return np.array(items, object)


words = text([["Größe", ""], ["a b  c", "42"]])
sample(ops.string_concat, text([["Größe!", "?"], ["a b  c!", "42?"]]), words, text(["!", "?"]))
sample(ops.string_concat, text("ab"), text("a"), text("b"))
sample(ops.string_lower, text([["größe", ""], ["a b  c", "42"]]), words)
sample(ops.string_upper, text([["GRÖSSE", ""], ["A B  C", "42"]]), words)
sample(ops.string_length, np.array([[5, 0], [6, 2]]), words)
sample(ops.string_length, np.array(7), text("Größe"), "bytes")
sample(ops.string_split, (text([["a", "b", "c"], ["42", "", ""]]), np.array([3, 1])), words[1])
sample(ops.string_split, (text(["a", ",b"]), np.array(2)), text("a,,b"), ",", 1)
sample(ops.string_split, (text([]).reshape(0, 0), np.zeros(0, np.int64)), text([]))
sample(ops.regex_full_match, np.array([[True, False], [False, True]]), words, r"\w+")
sample(ops.string_to_number, f32([1.5, -2e3, np.inf]), text(["1.5", " -2e3", "INF"]))
sample(ops.string_to_number, np.array(2**63 - 1), text("9223372036854775807"), "int64")
sample(ops.number_to_string, text(["0.1", "-3.0", "nan"]), f32([0.1, -3, np.nan]))
sample(ops.number_to_string, text("007"), np.array(7, np.int32), "03d")
