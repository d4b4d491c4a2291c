"""One short pipeline for each family of algorithms. A recipe returns its stages, and uses public names only."""
