"""ggnet's own files."""
