"""robeval inside other tools."""
