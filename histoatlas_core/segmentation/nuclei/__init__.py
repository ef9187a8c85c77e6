"""Nuclear outlines and the cell table."""
