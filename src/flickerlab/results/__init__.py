"""The schemas of stored results and comparisons."""
