"""Artifacts and their keys, DVC workspaces and MLflow tracking."""
