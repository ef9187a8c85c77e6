"""Table readers. Each returns data in the HistoAtlas schema, or raises an InputError that locates the invalid cell."""
