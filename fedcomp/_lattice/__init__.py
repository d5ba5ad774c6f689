"""Tensors as integers on a lattice. The lattices that ``auto`` writes are a stored format."""
