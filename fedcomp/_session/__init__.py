"""Keeps clients in step with the server: the two sessions and their messages, without Flower."""
