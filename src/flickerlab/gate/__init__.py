"""Turns measurements into a verdict."""
