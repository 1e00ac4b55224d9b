"""Scores for a trained model. An eval task turns a row into one of the items exported here."""

from trainworks.evaluate.items import Choice, Passage, Question

__all__ = ["Choice", "Passage", "Question"]
