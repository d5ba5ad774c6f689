"""Both directions folded alike, with the server adopting the model that clients decode."""
