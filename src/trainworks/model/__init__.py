"""The decoder and its Hugging Face mappings."""
