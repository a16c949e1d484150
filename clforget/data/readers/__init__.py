"""One module for each file format, and for finding the files."""
