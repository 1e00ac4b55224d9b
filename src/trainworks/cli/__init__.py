"""The `trainworks` command."""
