"""This package holds what the platforms share whose host code we do not compile."""
