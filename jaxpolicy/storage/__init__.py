"""Saving and loading, and the formats of earlier releases."""
