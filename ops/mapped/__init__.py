"""Guards for work on a file that is mapped into memory. Imports no torch."""
