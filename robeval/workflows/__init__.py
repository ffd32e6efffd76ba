"""What users ask for, from a spec or from Python objects to a finished folder."""
