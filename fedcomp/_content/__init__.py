"""Pure functions from a tensor's values, never its name, to what may be done with it."""
