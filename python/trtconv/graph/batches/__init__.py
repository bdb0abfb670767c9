"""Follows the rows of a batch through a graph, to prove that each is computed by itself."""
