"""Support for ``flwr.server.strategy``, whose strategies never see a Grid."""
