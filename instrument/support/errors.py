"""Defines the errors that reach users."""


class InstrumentError(Exception):
    """This is a failure that the user can act on: its cause and, where we know it, the mend."""

    def __init__(self, cause: str, mend: str = "") -> None:
        super().__init__(cause, mend)
        self.cause = cause
        self.mend = mend

    def __str__(self) -> str:
        return f"{self.cause}\n  to mend it: {self.mend}" if self.mend else self.cause
