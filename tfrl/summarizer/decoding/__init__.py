"""From a model to summaries: search, sampling, `decode`, `summarize` and `export`."""
