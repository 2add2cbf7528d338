"""A loaded model: batches, state, graphs, and the cost of a pass."""
