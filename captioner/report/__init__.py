"""Turns stored results into tables, figures and an HTML page, for any stages and metrics.

Runs are pooled into seed groups, whose statistics fill `Table` and `Chart` objects. Those are then
rendered as HTML, Markdown, LaTeX, CSV and images.
"""
