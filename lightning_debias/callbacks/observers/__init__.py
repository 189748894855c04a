"""Callbacks that measure a run: they find its pairs, and score them."""
