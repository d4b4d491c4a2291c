"""Figures that say why a run does not learn, and the findings that follow from them."""
