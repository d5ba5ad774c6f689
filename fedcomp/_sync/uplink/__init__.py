"""Clients to server: a reply as its difference from the version that was sent."""
