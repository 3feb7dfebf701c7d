"""This package reads what a run recorded: its results files, and the site tables in them."""
