"""Integers to bytes and back: entropy coders and fixed-width packing."""
