"""Models and data to train."""
