"""The commands of `nibble`. All are imported to build the help, so each imports torch only inside `run`."""
