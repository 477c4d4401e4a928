"""The errors of a failed scan."""

from fedloc.errors import FedlocError


class ScanError(FedlocError):
    """This scan failed. It is never passed on as an empty one."""


class UnusableToolError(ScanError):
    """This tool cannot scan here, but another might."""


class NotPermittedError(UnusableToolError):
    """The process lacks the privilege to scan."""
