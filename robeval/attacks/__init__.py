"""Attacks propose images; the harness judges them. Importing this registers the attack types."""

from robeval.attacks import apgd, autoattack, hill, ladder, libraries, pgd, square, transfer

__all__ = ["apgd", "autoattack", "hill", "ladder", "libraries", "pgd", "square", "transfer"]
