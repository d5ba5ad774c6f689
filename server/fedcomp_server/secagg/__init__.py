"""Support for Flower's SecAgg+ workflow."""
