"""CSV files. PyArrow decodes and parses them; errfold locates the header and converts numbers."""
