"""An OpenAI-compatible HTTP server. `lifecycle` runs it, and `app` puts it together around the models.

No request should get a 5xx. To fuzz the routes for one, serve a tiny model and run
`schemathesis run http://127.0.0.1:8000/openapi.json -c not_a_server_error --suppress-health-check all`.
"""
