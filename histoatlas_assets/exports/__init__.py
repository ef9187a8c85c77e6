"""Results in the formats of other programs: QuPath, GIS tools and spreadsheets."""
