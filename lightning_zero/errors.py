"""Errors that come from having several ranks."""


class RanksDisagree(RuntimeError):
    """The ranks wait for different things, so none can go on."""


class RankLost(RuntimeError):
    """A rank that this one needs has failed or exited."""
