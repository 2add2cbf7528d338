"""Self-drafting: a small trained network that guesses from the target's own hidden states.

For a node of a tree, the head predicts what the target's output layer would be given there. It reads:

- the target's states after two thirds of its layers and after the last, which are left over from the last pass;
- the embedding of the node's token, and the node's depth;
- the node's n-gram continuations, which stand in for attention.

Residual SwiGLU blocks do the work. The logits come from a trimmed copy of the target's output layer, and from the
target's own rows for the continuations. The head has no cache and no recurrence, so nodes of any depth share one call.
"""
