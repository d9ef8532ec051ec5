"""Scores several methods on a data set, and ranks them."""
