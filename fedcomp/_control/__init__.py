"""Decides each round how every tensor travels, from the models that the strategy publishes."""
