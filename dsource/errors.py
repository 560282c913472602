"""The error for input that dsource cannot use."""


class DsourceError(ValueError):
    """Bad input. The message names the cause and the fix; the command line prints it and exits with 2."""


class MissingModeError(DsourceError):
    """The source has no data for this mode, as opposed to having failed to read it."""


class NoRandomAccessError(DsourceError, NotImplementedError):
    """The source cannot fetch examples by index."""
