"""Rewards: the built-in ones, and the weighted panel that scores a completion."""
