"""The two sides of `forerun chat`."""
