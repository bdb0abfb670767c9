"""`doctor --full`: engines of every operator, held against stored values."""
