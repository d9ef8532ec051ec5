"""Tiled and chunked model inference on a whole video."""
