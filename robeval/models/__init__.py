"""Loaders and adapters: each network's scaling, size and timestep convention ends here."""
