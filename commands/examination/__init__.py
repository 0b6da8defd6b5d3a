"""What `nibble doctor` checks, in a process of its own, and its report."""
