"""Writes saved models, the folders that a server loads."""
