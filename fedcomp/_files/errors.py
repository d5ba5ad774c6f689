"""The error for a file that cannot be read or written."""


class FileError(ValueError):
    """The message is one line, and names the file."""
