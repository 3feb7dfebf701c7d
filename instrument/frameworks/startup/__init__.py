"""This folder is put on the path of a script that runs under tools."""
