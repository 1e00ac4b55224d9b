"""Orchestration: the Prefect flow and the submitit jobs that it runs."""
