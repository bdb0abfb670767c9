"""The CEASC detection head on five pyramid levels."""
