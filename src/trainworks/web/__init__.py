"""The memory planner as a local page and an API."""
