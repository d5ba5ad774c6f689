"""The tensors that fedcomp accepts, on the host or a GPU, singly and as whole models."""
