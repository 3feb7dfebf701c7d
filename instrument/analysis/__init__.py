"""Analyses of IR that tools and the pipeline share."""
