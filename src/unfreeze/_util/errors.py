"""Everything the library raises on bad input."""


class UnfreezeError(Exception):
    """The base of every error that unfreeze raises."""


class GraphError(UnfreezeError, ValueError):
    """A name, pattern or edit does not fit the graph."""


class UnknownVariableError(GraphError, KeyError):
    """The graph has no variable of that name."""

    __str__ = Exception.__str__  # KeyError would put the whole message in quotes


class OpError(UnfreezeError, ValueError):
    """An op was given a dtype, shape or attribute that it cannot take."""


class IndexRangeError(OpError, IndexError):
    """An index read from data lies outside the axis that it indexes."""


class OutOfMemoryError(UnfreezeError, MemoryError):
    """A run needs more memory than there is."""


class FeedError(UnfreezeError, ValueError):
    """A feed is missing, or has the wrong dtype or shape."""


class GradientError(UnfreezeError, ValueError):
    """A gradient was asked for where none is defined."""


class ModelFileError(UnfreezeError):
    """A model file cannot be read or written."""


class UnsupportedOpError(ModelFileError):
    """A file or graph holds ops that cannot be translated. `ops` names them all."""

    def __init__(self, message: str, ops: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.ops = ops


class EngineError(UnfreezeError):
    """The chosen engine does not exist, or cannot run this graph."""


class CompilerFaultError(EngineError):
    """The compiler failed on a sound program, before any parameter was changed."""


class TrainingError(UnfreezeError):
    """Training cannot start or go on. The parameters hold their last good values."""


class DataError(UnfreezeError, ValueError):
    """A table, an image or another file of examples cannot be read, or does not fit the model."""


class MissingExtraError(UnfreezeError, ImportError):
    """An optional dependency is not installed. The message gives the command that installs it."""


class StandInWarning(UserWarning):
    """A placeholder of an eager graph has no example, so values are computed from ones."""


class UntrainedParameterWarning(UserWarning):
    """Some parameters get no gradient from the loss, so training leaves them as they are."""
