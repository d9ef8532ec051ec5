"""The images in a report."""
