"""Measurements of arrowpack. This file keeps an installed package of the same name from winning."""
