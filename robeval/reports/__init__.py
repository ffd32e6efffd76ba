"""Showing a Report."""
