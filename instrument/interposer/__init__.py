"""Instruments programs that another compiler built, as they run."""
