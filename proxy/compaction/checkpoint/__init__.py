"""What a checkpoint is, how it is found again, and the request that it makes of a history."""
