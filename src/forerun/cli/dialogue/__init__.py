"""The parts of `forerun chat`."""
