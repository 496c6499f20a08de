"""Devices, host memory, collectives and the agreement between ranks."""
