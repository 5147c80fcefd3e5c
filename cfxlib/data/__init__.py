"""Photos, their geometry, and the data sets that hold them."""
