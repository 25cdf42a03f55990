"""Running Python functions of tensors as programs, and the transforms of such functions."""
