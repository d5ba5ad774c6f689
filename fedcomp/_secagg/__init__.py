"""Updates as narrow integers that secure aggregation can add, without Flower or cryptography."""
