"""The pipeline's stages, each declared once."""
