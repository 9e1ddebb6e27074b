"""What becomes of a loss when batches are joined or padded."""
