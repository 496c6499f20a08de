"""A simulated GPU, on which a missing wait fails a test. `ordering.py` explains how."""
