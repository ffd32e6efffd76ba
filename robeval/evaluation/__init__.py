"""The verdict, its statistics and diagnostics, and the Report."""
