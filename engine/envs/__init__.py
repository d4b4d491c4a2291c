"""Gymnasium environments behind one stepping interface."""
