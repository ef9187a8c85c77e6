"""The on-disk format of results."""
