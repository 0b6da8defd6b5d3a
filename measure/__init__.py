"""Times, memory and errors of our routes beside the dense layer and the peer: for `nibble bench` and benchmarks/."""
