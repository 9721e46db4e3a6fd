"""ND4J's ops by their own names and positional arguments, for people who come from SameDiff."""

from unfreeze.nd4j.array_files import read_array, write_array
from unfreeze.nd4j.custom_op import DynamicCustomOp
from unfreeze.nd4j.description import OpDescription, describe

__all__ = ["DynamicCustomOp", "OpDescription", "describe", "read_array", "write_array"]
