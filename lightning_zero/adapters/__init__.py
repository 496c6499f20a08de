"""The only code that imports Lightning."""
