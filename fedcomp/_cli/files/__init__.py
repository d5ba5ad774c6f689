"""Tensors in other libraries' files."""
