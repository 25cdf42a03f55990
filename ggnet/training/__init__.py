"""The trainer, `fit`, and what `compile` chooses."""
