"""Embeddings and reranking: the routes with which a program finds the texts that bear on a question."""
