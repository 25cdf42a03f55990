"""Damages files of every kind that ggnet reads, opens them, and judges what comes out."""
