"""Saved results, as Markdown tables and SVG charts."""
