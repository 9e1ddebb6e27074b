"""What a fit shows and logs."""
