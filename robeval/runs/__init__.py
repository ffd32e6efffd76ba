"""From a spec to a run folder and its Report."""
