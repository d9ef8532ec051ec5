"""Matches an output to its reference or source in time and space, and finds scene cuts."""
