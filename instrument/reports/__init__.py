"""This package holds a report, and lays it out for terminals, browsers and code scanning."""
