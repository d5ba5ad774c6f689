"""Text that users type: spec strings, the names in them, and options."""
