"""A module for each scheme of SR references: `NAME:TEXT` calls `load(TEXT, scale)` of NAME.py."""
