"""Attacks propose images; the harness judges them. Importing this registers the attack types."""

from robeval.attacks import pgd

__all__ = ["pgd"]
