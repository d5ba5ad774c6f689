"""Server to clients: published versions of a model, and the differences between them."""
