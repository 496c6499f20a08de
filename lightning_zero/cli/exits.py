"""How the command ends."""

from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    USAGE = 2
    NOT_FOUND = 3
    TARGET_EXISTS = 4
    NOTHING_FITS = 5
    INTERRUPTED = 130

    @classmethod
    def of(cls, error: Exception) -> "Exit":
        if isinstance(error, Refusal):
            return error.code
        return cls.NOT_FOUND if isinstance(error, FileNotFoundError) else cls.FAILED


class Refusal(Exception):
    def __init__(self, message: str, code: Exit = Exit.USAGE) -> None:
        super().__init__(message)
        self.code = code
