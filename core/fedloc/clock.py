"""The date, on machines that may have none. A Pi has no clock battery, and can boot in 1970."""

from datetime import UTC, datetime, timedelta

RELEASE_TIME = datetime(2027, 1, 1, tzinfo=UTC)
"""A clock that shows a time before this release is certainly wrong."""
EXPIRY_WARNING = timedelta(days=90)
RENEWAL_MARGIN = timedelta(days=365)
"""Certificates renew themselves this long before they end, so a warning means that one has not."""


def is_clock_unset() -> bool:
    return datetime.now(UTC) < RELEASE_TIME


def get_plausible_now() -> datetime:
    return max(datetime.now(UTC), RELEASE_TIME)
