"""Publish a night's parts in a Delta or an Iceberg table."""
