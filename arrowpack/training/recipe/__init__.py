"""Recipes: a YAML file read into sources, a schedule, and loaders."""
