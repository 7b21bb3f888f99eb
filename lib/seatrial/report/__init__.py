"""The report: `page` renders the evidence as HTML, and `figures` writes the docs' tables from it."""
