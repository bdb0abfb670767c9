"""Turns standard layers into our nodes, and folds their neighbours into them."""
