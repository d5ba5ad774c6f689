"""A Flower app with SecAgg+, compressed by fedcomp."""
