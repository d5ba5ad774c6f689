"""Server to clients: published versions of a model, and the routes between them."""
