"""Formulas and data frames: their encoding, and the answers that are given for them."""
