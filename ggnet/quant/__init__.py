"""Importance matrices, quantizing, and finding where a quantized model's loss comes from."""
