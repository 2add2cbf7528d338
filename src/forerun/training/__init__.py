"""Distils a target into a head for self-drafting."""
