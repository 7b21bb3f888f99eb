"""The report: `panels` turns evidence into what `page.html.jinja` shows, and `figures` into the docs' tables."""
