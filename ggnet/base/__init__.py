"""Small tools that know nothing of tensors."""
