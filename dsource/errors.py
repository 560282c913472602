"""The error for input that dsource cannot use."""


class DsourceError(ValueError):
    """Bad input. The message names the cause and the fix; the command line prints it and exits with 2."""
