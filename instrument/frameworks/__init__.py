"""Runs inside a Python program under `instrument run`, and tells the runtime about its frameworks.

The program may have an environment of its own, with Python 3.9 or later. So this package uses
only the standard library, and imports its own modules relatively: see startup/sitecustomize.py.
"""
