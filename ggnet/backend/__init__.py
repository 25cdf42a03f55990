"""Runs graphs on ggml. No other package touches ggml, and nothing unchecked reaches it."""
