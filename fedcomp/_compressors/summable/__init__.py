"""Compressors whose integers can be added before they are decoded."""
