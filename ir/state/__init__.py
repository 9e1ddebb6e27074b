"""The memory that outlives a step, as the compiler sees it."""
