"""Tensors in the files that people save."""
