"""Timestamps for result records."""

from datetime import UTC, datetime


def get_timestamp() -> str:
    """Return the current UTC time in ISO 8601 format."""
    return datetime.now(UTC).isoformat()


def parse_timestamp(text: str) -> float:
    """Return the POSIX time of an ISO 8601 timestamp, or 0 if it is invalid."""
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        return 0.0
