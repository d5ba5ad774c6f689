"""Named arrays as self-contained bytes."""
