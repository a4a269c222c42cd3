"""What is there: the examples of folders, catalogues and arrays, before any is decoded."""
