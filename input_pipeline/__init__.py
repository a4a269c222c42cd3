"""From users' data to batches: `sources` finds the examples, and the rest decodes, loads and prepares them."""
