"""Users' files as text and tables, and atomic writes."""
