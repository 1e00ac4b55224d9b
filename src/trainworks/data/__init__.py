"""Reading, chat rendering, shards and batches."""
