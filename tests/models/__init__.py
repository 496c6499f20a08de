"""Models behave here as they do under DDP."""
