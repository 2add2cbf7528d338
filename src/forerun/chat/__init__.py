"""Conversations: through a chat template on the way in; text, reasoning and calls on the way out. No web stack."""
