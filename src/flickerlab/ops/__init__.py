"""Pure functions on pictures, rectangles and streams."""
