"""One short pipeline for each family of algorithms, written with public names only."""
