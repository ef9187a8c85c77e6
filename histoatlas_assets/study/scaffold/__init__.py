"""Generate the settings and tables of a new study."""
