"""Attacks propose images; the harness judges them. Importing this registers the attack types."""

from robeval.plugins import import_modules

import_modules(__name__)
