"""Assets that are partitioned by slide."""
