"""What `nibble bench` times: one Linear layer on each route, beside the dense one and the peer's."""
