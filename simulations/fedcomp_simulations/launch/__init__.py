"""Runs Flower apps on private SuperLinks, on the loopback interface."""
