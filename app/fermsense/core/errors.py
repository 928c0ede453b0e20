"""The errors that are reported to users. Each message states the cause and, where possible, the remedy."""


class FermsenseError(Exception):
    """The base class. The command line prints these errors without a traceback."""


class TableError(FermsenseError, ValueError):
    """A file or table cannot be read, or cannot be used for training."""


class RecipeError(FermsenseError, ValueError):
    """A recipe, plant file or option is invalid."""


class ArtifactError(FermsenseError, ValueError):
    """A model file is truncated, is not a fermsense artifact, or is from a newer release."""


class SampleError(FermsenseError, ValueError):
    """A sample has an unknown tag or an invalid value."""


class NotFoundError(FermsenseError, LookupError):
    """The requested batch, model or lab result does not exist."""


class ConflictError(FermsenseError):
    """The request conflicts with the stored state."""


class UnavailableError(FermsenseError):
    """The database or a model is temporarily unavailable. Retrying the request is safe."""
