"""Size limits for inputs (docs/inputs/slides.md). Each limit is checked before the input is decoded."""

MAX_SLIDE_MM2 = 10_000
"""A standard glass slide is 1,875 mm², and a whole-mount one 3,750."""

MAX_SLIDE_PIXELS = 250_000_000_000
"""A 40× scan of a whole standard slide has 30 billion."""

MAX_UNTILED_PIXELS = 1_000_000_000
"""An untiled image is decoded into memory in one piece."""

MAX_CELLS = 50_000_000
"""The limit per slide. A large resection has 2 to 5 million cells."""
