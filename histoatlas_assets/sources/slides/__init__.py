"""Find and read whole-slide images."""
