"""Runs the scripts in Keras on PyTorch, in float64. It patches Keras, so only a worker's process may import it."""
