"""Sailfin inside other libraries."""
