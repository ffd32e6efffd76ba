"""Labelled images from arrays, files and folders."""
