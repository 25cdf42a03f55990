"""A package, so that none of this name in site-packages hides it."""
