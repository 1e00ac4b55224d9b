"""Typed, self-validating settings. Nothing here imports torch."""
