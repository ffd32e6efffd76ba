"""A module for each scheme of denoiser references: `NAME:TEXT` calls `load(TEXT)` of NAME.py."""
