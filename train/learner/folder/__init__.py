"""A fit's artifact folder: what is kept there, and going on from it."""
