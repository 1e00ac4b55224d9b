"""Memory estimates from a traced training step, and the plans that follow from them."""
