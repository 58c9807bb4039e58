"""The one way in which a GPU's kernel can fail to be ready."""


class Unavailable(RuntimeError):
    """A kernel could not be compiled or loaded, or failed its check. The message says why.

    If it is `transient`, as for a lack of memory, a later attempt may succeed.
    """

    def __init__(self, message: str, *, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient
