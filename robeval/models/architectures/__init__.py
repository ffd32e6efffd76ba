"""The networks that no library builds for the loaders."""
