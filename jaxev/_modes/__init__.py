"""Finding maxima."""
