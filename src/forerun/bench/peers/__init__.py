"""Other engines, as modes of a benchmark."""
