"""Parse delimited text and workbooks into tables and matrices."""
