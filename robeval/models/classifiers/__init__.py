"""A module for each scheme of classifier references: `NAME:TEXT` calls `load(TEXT)` of NAME.py."""
