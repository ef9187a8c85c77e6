"""A synthetic study with a planted association. Its patients are simulated."""
