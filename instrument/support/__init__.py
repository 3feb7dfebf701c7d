"""This package holds the plumbing: errors, files, processes, the cache and the console."""
