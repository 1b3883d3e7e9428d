"""The errors that graft raises on purpose."""


class GraftError(Exception):
    """Something the user can put right: a one-line cause, and a hint at what to do next."""

    kind = "GraftError"
    """What `--json` calls it: the name of its nearest public class."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __init_subclass__(cls) -> None:
        if not cls.__name__.startswith("_"):
            cls.kind = cls.__name__


class InputError(GraftError):
    """A file, address or option is missing, malformed or unsuitable."""


class OutputError(GraftError):
    """An output cannot be written, or would destroy something."""


class BuildError(GraftError):
    """The fork could not be fetched, patched or compiled."""


class ServerError(GraftError):
    """A server or the built library did not start, died or gave an unusable answer."""


class CheckFailed(GraftError):
    """A check ran and did not hold."""
