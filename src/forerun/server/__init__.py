"""An OpenAI-compatible HTTP server. `lifecycle` runs it, and `app` puts it together around the models."""
