"""Clients to server: a reply as its difference from the version that was sent.

``choice`` picks each tensor's treatment. ``exact``, ``fine``, ``lossy`` and ``method`` each have an
encoder beside its decoder. ``writer`` and ``reader`` put a whole record together and take it apart.
"""
