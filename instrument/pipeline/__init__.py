"""The pipeline takes device IR through the same stages on every platform, and names none."""
