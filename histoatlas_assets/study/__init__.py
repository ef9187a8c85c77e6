"""A study's settings and inputs: its slides, its tables and their validation."""
